#include "launch/node_messages.h"

#include "base/sizes.h"
#include "base/wire.h"
#include "launch/launch.h"

namespace collectives::detail {
namespace {

constexpr std::size_t longest_node_message = 64 * kib;

}  // namespace

std::string NodeInfo::pack() const {
  return encode(ranks, static_cast<char>(keep_going), host, address, port);
}

NodeInfo NodeInfo::unpack(std::string_view bytes) {
  WireReader reader(bytes);
  NodeInfo info{.ranks = reader.get<int>(),
                .keep_going = reader.get<char>() != 0,
                .host = reader.get<std::string>(),
                .address = reader.get<std::string>(),
                .port = reader.get<std::uint16_t>()};
  if (info.ranks < 1 || info.ranks > most_local_ranks) {
    throw_error(ErrorCode::system, "another launcher claims to have {} ranks", info.ranks);
  }
  return info;
}

std::string NodeMessage::frame() const {
  const std::string_view text = std::string_view(cause.text).substr(0, longest_node_message / 2);
  return encode(
      encode(static_cast<char>(finished), static_cast<char>(any_succeeded), text, cause.rank, left_out));
}

std::optional<NodeMessage> NodeMessage::take_from(std::string& received) {
  constexpr std::size_t header = sizeof(std::uint64_t);
  if (received.size() < header) return std::nullopt;
  const auto size = WireReader(received).get<std::uint64_t>();
  if (size > longest_node_message) throw_error(ErrorCode::system, "another launcher's message is too long");
  if (received.size() - header < size) return std::nullopt;
  WireReader reader(std::string_view(received).substr(header, size));
  NodeMessage message{.finished = reader.get<char>() != 0,
                      .any_succeeded = reader.get<char>() != 0,
                      .cause = {reader.get<std::string>(), reader.get<int>()},
                      .left_out = reader.get<std::string>()};
  received.erase(0, header + size);
  return message;
}

}  // namespace collectives::detail
