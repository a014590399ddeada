#include "net/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <cstring>
#include <system_error>

#include "base/errors.h"
#include "base/text.h"
#include "net/address.h"
#include "net/retry.h"

namespace collectives::detail {
namespace {

struct Endpoint {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  sockaddr* get() noexcept { return reinterpret_cast<sockaddr*>(&storage); }
  bool operator==(const Endpoint& other) const noexcept {
    return size == other.size && std::memcmp(&storage, &other.storage, size) == 0;
  }
};

[[noreturn]] void throw_socket_error(std::string_view action, int number) {
  const auto fail = [&](ErrorCode code) {
    throw_error(code, "cannot {}: {}", action, std::generic_category().message(number));
  };
  if (number == EADDRINUSE) fail(ErrorCode::unavailable);
  for (const int lost : {ECONNREFUSED, ECONNRESET, EPIPE, ETIMEDOUT, EHOSTUNREACH}) {
    if (number == lost) fail(ErrorCode::peer_lost);
  }
  throw_errno(action, number);
}

Endpoint tcp_endpoint(const std::string& address, std::uint16_t port) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (::getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    throw_invalid("{} is not a numeric IPv4 or IPv6 address", quote(address));
  }
  Endpoint endpoint;
  endpoint.size = found->ai_addrlen;
  std::memcpy(&endpoint.storage, found->ai_addr, endpoint.size);
  ::freeaddrinfo(found);
  return endpoint;
}

Endpoint abstract_endpoint(std::string_view name) {
  sockaddr_un address{};
  constexpr std::size_t longest = sizeof address.sun_path - 1;
  if (name.empty() || name.size() > longest) {
    throw_invalid("the socket name {} must have 1 to {} bytes", quote(name), longest);
  }
  address.sun_family = AF_UNIX;
  name.copy(&address.sun_path[1], name.size());
  Endpoint endpoint;
  endpoint.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  std::memcpy(&endpoint.storage, &address, sizeof address);
  return endpoint;
}

Endpoint own_endpoint(int fd) {
  Endpoint endpoint;
  if (::getsockname(fd, endpoint.get(), &endpoint.size) != 0) throw_errno("read a socket's address");
  return endpoint;
}

template <class T>
void set_option(int socket, int level, int name, T value) {
  ::setsockopt(socket, level, name, &value, sizeof value);
}

/// Empty if it fails, with errno set.
Fd open_socket(const Endpoint& endpoint) {
  const int family = endpoint.storage.ss_family;
  Fd socket = Fd::make_private(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (socket && family != AF_UNIX) {
    // Accepted connections inherit these. Closed connections of either end then keep no port from a listener.
    set_option(socket.get(), IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  }
  return socket;
}

Connecting start_connecting_to(Endpoint endpoint) {
  Fd socket = open_socket(endpoint);
  const bool started =
      socket && (::connect(socket.get(), endpoint.get(), endpoint.size) == 0 || errno == EINPROGRESS);
  const int number = started ? 0 : errno;
  return {std::move(socket), number};
}

Fd listen_on(Endpoint endpoint, const std::string& label) {
  constexpr int backlog = 65535;  // the kernel lowers it to net.core.somaxconn
  Fd socket = open_socket(endpoint);
  if (!socket) throw_errno("open a socket");
  if (endpoint.storage.ss_family == AF_INET6) set_option(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (::bind(socket.get(), endpoint.get(), endpoint.size) != 0 || ::listen(socket.get(), backlog) != 0) {
    const int number = errno;
    throw_socket_error("listen on " + label, number);
  }
  return socket;
}

ucred peer_credentials(int fd) {
  ucred peer{.pid = 0, .uid = static_cast<uid_t>(-1), .gid = static_cast<gid_t>(-1)};
  socklen_t size = sizeof peer;
  ::getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

}  // namespace

Fd listen_tcp(const std::string& numeric_address, std::uint16_t port) {
  return listen_on(tcp_endpoint(numeric_address, port), format_endpoint(numeric_address, port));
}

Fd listen_tcp_everywhere(std::uint16_t port) {
  try {
    return listen_tcp("::", port);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::unavailable) throw;
    return listen_tcp("0.0.0.0", port);
  }
}

Fd listen_local(std::string_view abstract_name) {
  return listen_on(abstract_endpoint(abstract_name), fmt::format("@{}", abstract_name));
}

Connecting start_connecting(const std::string& numeric_address, std::uint16_t port) {
  return start_connecting_to(tcp_endpoint(numeric_address, port));
}

Connecting start_connecting_locally(std::string_view abstract_name) {
  return start_connecting_to(abstract_endpoint(abstract_name));
}

int connecting_error(int fd) {
  int number = 0;
  socklen_t size = sizeof number;
  ::getsockopt(fd, SOL_SOCKET, SO_ERROR, &number, &size);
  // With nobody listening, the kernel may pick the same port for this end and connect it to itself.
  Endpoint peer;
  if (number != 0 || ::getpeername(fd, peer.get(), &peer.size) != 0 || own_endpoint(fd) != peer)
    return number;
  set_option(fd, SOL_SOCKET, SO_LINGER, linger{.l_onoff = 1, .l_linger = 0});
  return ECONNREFUSED;
}

Fd connect_tcp(const std::string& numeric_address, std::uint16_t port, TimePoint deadline) {
  const std::string action = "connect to " + format_endpoint(numeric_address, port);
  auto [socket, number] = start_connecting(numeric_address, port);
  if (number == 0) {
    if (!wait_ready(socket.get(), POLLOUT, deadline))
      throw_error(ErrorCode::timeout, "cannot {}: no answer", action);
    number = connecting_error(socket.get());
  }
  if (number != 0) throw_socket_error(action, number);
  return std::move(socket);
}

Fd connect_local(std::string_view abstract_name, TimePoint deadline) {
  const std::string action = fmt::format("connect to @{}", abstract_name);
  for (const Retry retry(deadline);;) {
    auto [socket, number] = start_connecting_locally(abstract_name);
    if (number == 0) return std::move(socket);
    // poll() cannot wait for room in the listener's queue.
    if (number != EAGAIN) throw_socket_error(action, number);
    if (!retry.pause()) throw_error(ErrorCode::timeout, "cannot {}: no answer", action);
  }
}

Fd accept_connection(int listener) {
  while (true) {
    const int fd = ::accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0) return Fd::make_private(fd);
    if (errno == EAGAIN) return {};
    if (errno != EINTR && errno != ECONNABORTED && errno != EPROTO) throw_errno("accept a connection");
  }
}

std::uint16_t local_port(int fd) {
  const Endpoint endpoint = own_endpoint(fd);
  if (endpoint.storage.ss_family == AF_UNIX) return 0;
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  sockaddr_in address{};
  std::memcpy(&address, &endpoint.storage, sizeof address);
  return ntohs(address.sin_port);
}

std::string local_address(int fd) { return numeric_address(*own_endpoint(fd).get()); }

std::string source_address_for(const std::string& numeric_address) {
  Endpoint endpoint = tcp_endpoint(numeric_address, 1);
  const Fd socket(::socket(endpoint.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!socket || ::connect(socket.get(), endpoint.get(), endpoint.size) != 0) return {};
  return local_address(socket.get());
}

Milliseconds time_since_last_send(int fd) {
  tcp_info info{};
  socklen_t size = sizeof info;
  ::getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size);
  return Milliseconds(info.tcpi_last_data_sent);
}

bool peer_is_same_user(int unix_fd) { return peer_credentials(unix_fd).uid == ::geteuid(); }

int peer_pid(int unix_fd) { return peer_credentials(unix_fd).pid; }

std::size_t write_some(int fd, std::string_view bytes) {
  const ssize_t sent = ::send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent >= 0) return static_cast<std::size_t>(sent);
  if (errno != EAGAIN && errno != EINTR) throw_socket_error("write to a socket", errno);
  return 0;
}

std::size_t write_some(int fd, std::span<const Bytes> parts) {
  std::array<iovec, 16> pieces;
  msghdr message{};
  message.msg_iov = pieces.data();
  for (const Bytes part : slice(parts, 0, pieces.size()))
    pieces[message.msg_iovlen++] = {.iov_base = const_cast<std::byte*>(part.data()), .iov_len = part.size()};
  const ssize_t sent = ::sendmsg(fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent >= 0) return static_cast<std::size_t>(sent);
  if (errno != EAGAIN && errno != EINTR) throw_socket_error("write to a socket", errno);
  return 0;
}

std::size_t read_some(int fd, std::span<char> into) {
  if (into.empty()) return 0;
  const ssize_t received = ::recv(fd, into.data(), into.size(), MSG_DONTWAIT);
  if (received > 0) return static_cast<std::size_t>(received);
  if (received == 0) throw Error(ErrorCode::peer_lost, std::string(end_of_stream));
  if (errno != EAGAIN && errno != EINTR) throw_socket_error("read from a socket", errno);
  return 0;
}

void write_all(int fd, std::string_view bytes, TimePoint deadline) {
  while (true) {
    bytes.remove_prefix(write_some(fd, bytes));
    if (bytes.empty()) return;
    if (!wait_ready(fd, POLLOUT, deadline)) throw_error(ErrorCode::timeout, "the other end is not reading");
  }
}

std::string read_exactly(int fd, std::size_t bytes, TimePoint deadline) {
  constexpr std::size_t first_step = 65536;
  std::string data;
  for (std::size_t filled = 0; filled < bytes;) {
    if (filled == data.size()) data.resize(std::min(bytes, std::max(first_step, 2 * filled)));
    const std::size_t received = read_some(fd, std::span(data).subspan(filled));
    filled += received;
    if (received == 0 && !wait_ready(fd, POLLIN, deadline)) {
      throw_error(ErrorCode::timeout, "the other end did not answer");
    }
  }
  return data;
}

}  // namespace collectives::detail
