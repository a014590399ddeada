#include "command/relay.h"

#include <sys/socket.h>

#include <array>

#include "base/errors.h"
#include "base/thread.h"

namespace collectives::tools {
namespace {

/// It arrives whole or not at all. The relay answers each with an errno.
struct TextPiece {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::array<char, 1008> text{};
};

template <class Message>
bool send_message(int socket, const Message& message) {
  ssize_t sent = 0;
  do {
    sent = ::send(socket, &message, sizeof message, MSG_NOSIGNAL);
  } while (sent < 0 && errno == EINTR);
  return sent == sizeof message;
}

template <class Message>
bool receive_message(int socket, Message& message) {
  ssize_t got = 0;
  do {
    got = ::recv(socket, &message, sizeof message, 0);
  } while (got < 0 && errno == EINTR);
  return got == sizeof message;
}

}  // namespace

OutputRelay::OutputRelay(Transcript& transcript) : output_(transcript) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) != 0)
    detail::throw_errno("make a socket for the text");
  own_end_ = detail::Fd(ends[0]);
  ranks_end_ = detail::Fd(ends[1]);
  thread_ = detail::start_thread("coll-relay", [this] { print_all(); });
}

void OutputRelay::finish() {
  if (!thread_.joinable()) return;
  ::shutdown(ranks_end_.get(), SHUT_WR);
  thread_.join();
}

void OutputRelay::print_all() {
  std::uint64_t printed = 0;
  for (TextPiece piece; receive_message(own_end_.get(), piece);) {
    if (const std::uint64_t end = piece.offset + piece.size; end > printed) {
      output_.write(std::string_view(piece.text.data(), piece.size).substr(printed - piece.offset));
      printed = end;
    }
    send_message(own_end_.get(), output_.error());
  }
}

int send_to_relay(int descriptor, std::uint64_t offset, std::string_view text) {
  int error = 0;
  for (TextPiece piece{offset}; !text.empty() && error == 0; piece.offset += piece.size) {
    piece.size = text.copy(piece.text.data(), piece.text.size());
    text.remove_prefix(piece.size);
    if (!send_message(descriptor, piece) || !receive_message(descriptor, error)) return EIO;
  }
  return error;
}

}  // namespace collectives::tools
