// A backend of one's own: channels over Unix sockets, between processes of one user on one host.
#pragma once

#include <collectives/channel.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace own_backend {

/// Owns a descriptor.
class Socket {
 public:
  explicit Socket(int descriptor = -1) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket() {
    if (is_open()) ::close(descriptor_);
  }

  int get() const { return descriptor_; }
  bool is_open() const { return descriptor_ >= 0; }

  bool peer_is_same_user() const {
    ucred peer{};
    socklen_t length = sizeof peer;
    return ::getsockopt(descriptor_, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == ::geteuid();
  }

 private:
  int descriptor_;
};

/// The lower rank listens, and the higher one dials. flush() keeps its default, because the kernel delivers
/// what write() has taken even if this process ends.
class UnixChannel final : public collectives::Channel {
 public:
  explicit UnixChannel(bool listens) : listens_(listens) {
    Socket& mine = listens ? listener_ : stream_;
    mine = Socket(check(::socket(AF_UNIX, SOCK_STREAM | flags, 0), "socket"));
    if (!listens) return;
    // Given no name, the kernel picks an unused one, which is not a file and goes away with the socket.
    const sa_family_t family = AF_UNIX;
    check(::bind(listener_.get(), reinterpret_cast<const sockaddr*>(&family), sizeof family), "bind");
    check(::listen(listener_.get(), SOMAXCONN), "listen");
  }

  std::string address() override {
    if (!listens_) return {};
    sockaddr_un name{};
    socklen_t length = sizeof name;
    check(::getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&name), &length), "getsockname");
    return {reinterpret_cast<const char*>(&name), length};
  }

  void connect(std::string_view peer_address) override {
    if (listens_) return;
    sockaddr_un name{};
    const auto length =
        static_cast<socklen_t>(peer_address.copy(reinterpret_cast<char*>(&name), sizeof name));
    check(::connect(stream_.get(), reinterpret_cast<const sockaddr*>(&name), length), "connect");
    if (!stream_.peer_is_same_user()) throw std::runtime_error("the peer's socket belongs to another user");
  }

  std::size_t write(std::span<const std::span<const std::byte>> parts) override {
    if (!is_connected()) return 0;
    std::array<iovec, 16> pieces{};
    msghdr message{};
    message.msg_iov = pieces.data();
    for (const std::span<const std::byte> part : parts) {
      if (part.empty() || message.msg_iovlen == pieces.size()) continue;
      pieces[message.msg_iovlen++] = {.iov_base = const_cast<std::byte*>(part.data()),
                                      .iov_len = part.size()};
    }
    const ssize_t sent = ::sendmsg(stream_.get(), &message, MSG_NOSIGNAL);
    return would_block(sent) ? 0 : check(sent, "sendmsg");
  }

  std::size_t read(std::span<std::byte> into) override {
    if (into.empty() || !is_connected()) return 0;
    const ssize_t received = ::recv(stream_.get(), into.data(), into.size(), 0);
    if (received == 0) throw std::runtime_error("the peer has closed its socket");
    return would_block(received) ? 0 : check(received, "recv");
  }

  Readiness prepare_to_sleep(bool writing) override {
    if (!stream_.is_open()) return {.descriptor = listener_.get(), .events = POLLIN};
    return {.descriptor = stream_.get(), .events = static_cast<short>(writing ? POLLIN | POLLOUT : POLLIN)};
  }

 private:
  static constexpr int flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

  static bool would_block(ssize_t result) { return result < 0 && errno == EAGAIN; }

  template <class Result>
  static Result check(Result result, const char* call) {
    if (result < 0) throw std::system_error(errno, std::generic_category(), call);
    return result;
  }

  /// Accepts the peer if it has dialled. Anyone on the host can dial, so other users are turned away.
  bool is_connected() {
    while (!stream_.is_open()) {
      const int accepted = ::accept4(listener_.get(), nullptr, nullptr, flags);
      if (would_block(accepted)) return false;
      Socket caller(check(accepted, "accept4"));
      if (!caller.peer_is_same_user()) continue;
      stream_ = std::move(caller);
      listener_ = Socket();
    }
    return true;
  }

  bool listens_;
  Socket listener_;
  Socket stream_;
};

class UnixChannels final : public collectives::ChannelProvider {
 public:
  std::string_view name() const noexcept override { return "unix"; }

  std::unique_ptr<collectives::Channel> open(const Ends& ends) override {
    return std::make_unique<UnixChannel>(ends.rank < ends.peer);
  }
};

}  // namespace own_backend
