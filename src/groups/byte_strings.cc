#include "groups/byte_strings.h"

#include <array>
#include <numeric>

#include "base/errors.h"
#include "base/hash.h"

namespace collectives {
namespace detail {
namespace {

constexpr auto kind_names = std::to_array<std::string_view>(
    {"broadcast_bytes", "all_gather_bytes", "send_bytes", "broadcast_tensors", "send_tensors"});

/// Says what a header starts, and that it is one: a caller's own data will not hold these 64 bits by chance.
constexpr std::uint64_t mark_of(std::string_view kind_name) { return hash_text(kind_name, /*version*/ 1); }

struct Header {
  Header() = default;
  Header(ByteStringKind kind, int root_rank, std::size_t bytes)
      : mark(mark_of(kind_names[static_cast<std::size_t>(kind)])), root(root_rank), length(bytes) {}

  std::uint64_t mark = 0;
  std::int64_t root = 0;
  std::uint64_t length = 0;
};

/// Callers seldom move int8, so a plain call that meets a header nearly always fails the backend's check.
Buffer buffer_of(Header* headers, std::size_t count = 1) {
  return {headers, count * sizeof(Header), DataType::int8};
}

std::string describe_byte_string(const Header& header) {
  const auto* name = std::ranges::find(kind_names, header.mark, mark_of);
  if (name == kind_names.end()) return "a plain call on a buffer";
  return name->starts_with("broadcast") ? fmt::format("{}(root {})", *name, header.root)
                                        : fmt::format("{}()", *name);
}

[[noreturn]] void fail(Team& team, const Failure& failure, const Signature& call) {
  team.fail(failure);
  throw team.error(call);
}

/// Every rank's length, once all are known to be making the same call.
std::vector<std::size_t> meet(Communicator& group, Header mine, const CallOptions& options) {
  std::vector<Header> headers(static_cast<std::size_t>(group.size()));
  group.all_gather(buffer_of(&mine), buffer_of(headers.data(), headers.size()), options);
  const auto differs = [&](const Header& other) {
    return other.mark != mine.mark || other.root != mine.root;
  };
  if (std::ranges::any_of(headers, differs)) {
    Group& cpu = Access::cpu_group_of(group);
    Opinions opinions = cpu.team().opinions();
    for (int rank = 0; rank < group.size(); ++rank) opinions.add(rank, describe_byte_string(headers[rank]));
    fail(cpu.team(),
         opinions.violation("the ranks disagree on the operation or its root",
                            "Every rank of a group must make the same calls in the same order."),
         {.sequence = cpu.sequence(), .count = sizeof(Header), .kind = OpKind::all_gather});
  }
  std::vector<std::size_t> lengths(headers.size());
  std::ranges::transform(headers, lengths.begin(), &Header::length);
  return lengths;
}

void refuse_self(const Communicator& group, OpKind call, int peer) {
  if (peer != group.rank()) return;
  throw_invalid(
      "invalid argument in {}, {}: the peer is {}, but must be another rank, or the call would wait for "
      "itself",
      Access::cpu_group_of(group).team().label(), to_string(call), peer);
}

}  // namespace

std::string broadcast_byte_string(Communicator& group, ByteStringKind kind, std::string_view bytes, int root,
                                  const CallOptions& options) {
  const auto turn = Access::take_turn(group, OpKind::broadcast, options);
  const std::vector<std::size_t> lengths = meet(group, {kind, root, bytes.size()}, options);
  // All have passed this root, so all are refused, in the usual words.
  if (root < 0 || root >= group.size()) group.broadcast(Buffer(), root, options);
  return finish_or_fail(group, OpKind::broadcast, [&] {
    std::string body = root == group.rank() ? std::string(bytes) : std::string(lengths.at(root), '\0');
    group.broadcast(body, root, options);
    return body;
  });
}

std::vector<std::string> all_gather_byte_strings(Communicator& group, std::string_view bytes,
                                                 const CallOptions& options) {
  const auto turn = Access::take_turn(group, OpKind::all_gather, options);
  const std::vector<std::size_t> lengths =
      meet(group, {ByteStringKind::all_gather_bytes, 0, bytes.size()}, options);
  return finish_or_fail(group, OpKind::all_gather_v, [&] {
    std::string all(std::reduce(lengths.begin(), lengths.end()), '\0');
    group.all_gather_v(bytes, all, lengths, options);
    std::vector<std::string> strings;
    for (std::size_t rank = 0, offset = 0; rank < lengths.size(); offset += lengths[rank++]) {
      strings.push_back(all.substr(offset, lengths[rank]));
    }
    return strings;
  });
}

void send_byte_string(Communicator& group, ByteStringKind kind, std::string_view bytes, int peer, int tag,
                      const CallOptions& options) {
  refuse_self(group, OpKind::send, peer);
  const auto turn = Access::take_turn(group, OpKind::send, options);
  Header header(kind, 0, bytes.size());
  group.send(buffer_of(&header), peer, tag, options);
  finish_or_fail(group, OpKind::send, [&] { group.send(bytes, peer, tag, options); });
}

std::string receive_byte_string(Communicator& group, ByteStringKind kind, int peer, int tag,
                                const CallOptions& options) {
  refuse_self(group, OpKind::recv, peer);
  const auto turn = Access::take_turn(group, OpKind::recv, options);
  Header header;
  group.recv(buffer_of(&header), peer, tag, options);
  if (const Header expected(kind, 0, 0); header.mark != expected.mark) {
    fail(Access::cpu_group_of(group).team(),
         {.code = ErrorCode::contract_violation,
          .cause =
              fmt::format("a send and its receive disagree on the operation\n  rank {} sends with {}\n"
                          "  rank {} expects {}",
                          peer, describe_byte_string(header), group.rank(), describe_byte_string(expected))},
         signature_of(Transfer::recv(buffer_of(&header), peer, tag)));
  }
  return finish_or_fail(group, OpKind::recv, [&] {
    std::string body(header.length, '\0');
    group.recv(body, peer, tag, options);
    return body;
  });
}

void fail_midway(const Communicator& group, OpKind call, const std::exception& error) {
  const GroupPair groups = Access::groups_of(group);
  Team& cpu = groups.cpu->team();
  Team& device = groups.device->team();
  const Failure failure = cpu.failure().value_or(device.failure().value_or(cpu.own_failure(
      ErrorCode::system, fmt::format("failed in the middle of a message: {}", error.what()))));
  device.fail(failure);
  fail(cpu, failure, {.sequence = is_collective(call) ? groups.cpu->sequence() + 1 : 0, .kind = call});
}

}  // namespace detail

using detail::ByteStringKind;

std::string GroupCoordinator::broadcast_bytes(std::string_view bytes, int root, const CallOptions& options) {
  return detail::broadcast_byte_string(*this, ByteStringKind::broadcast_bytes, bytes, root, options);
}

std::vector<std::string> GroupCoordinator::all_gather_bytes(std::string_view bytes,
                                                            const CallOptions& options) {
  return detail::all_gather_byte_strings(*this, bytes, options);
}

void GroupCoordinator::send_bytes(std::string_view bytes, int peer, int tag, const CallOptions& options) {
  detail::send_byte_string(*this, ByteStringKind::send_bytes, bytes, peer, tag, options);
}

std::string GroupCoordinator::recv_bytes(int peer, int tag, const CallOptions& options) {
  return detail::receive_byte_string(*this, ByteStringKind::send_bytes, peer, tag, options);
}

}  // namespace collectives
