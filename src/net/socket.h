// Stream sockets without Asio. Every descriptor is non-blocking, closed on exec and in forked children,
// and has TCP_NODELAY where that applies. Nothing here raises SIGPIPE.
//
// Failures throw Error: `timeout` at a deadline, `peer_lost` when the other end has closed or refuses
// the connection, `invalid_argument` for a malformed address, and `system` otherwise.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/fd.h"
#include "base/memory.h"

namespace collectives::detail {

/// Port 0 picks a free one. "::" takes IPv4 clients too. A port or name in use throws `unavailable`.
Fd listen_tcp(const std::string& numeric_address, std::uint16_t port);
/// On every address of the machine, IPv6 ones too where it has IPv6.
Fd listen_tcp_everywhere(std::uint16_t port);
/// `abstract_name` has no leading zero byte.
Fd listen_local(std::string_view abstract_name);

/// One attempt: a refusal is not retried.
Fd connect_tcp(const std::string& numeric_address, std::uint16_t port, TimePoint deadline);
Fd connect_local(std::string_view abstract_name, TimePoint deadline);

/// A socket whose connection may still be under way, or the error number that ended the attempt.
struct Connecting {
  Fd socket;
  int error_number = 0;
};
Connecting start_connecting(const std::string& numeric_address, std::uint16_t port);
/// EAGAIN means that the listener's queue is full.
Connecting start_connecting_locally(std::string_view abstract_name);
/// How the attempt ended, once its socket is writable: zero, or an error number.
int connecting_error(int fd);

/// An empty Fd when no connection is waiting. Throws when the process is out of descriptors.
Fd accept_connection(int listener);

std::uint16_t local_port(int fd);
/// This end's numeric address, with IPv4-mapped ones in IPv4 form. Empty for a Unix socket.
std::string local_address(int fd);
/// The address of this machine from which packets to `numeric_address` would leave, or an empty one if there
/// is no route. Nothing is sent.
std::string source_address_for(const std::string& numeric_address);
/// The time since this end last sent data or, if it never has, since the kernel accepted the connection. Zero
/// for a Unix socket.
Milliseconds time_since_last_send(int fd);
bool peer_is_same_user(int unix_fd);
/// Zero when it is unknown.
int peer_pid(int unix_fd);

/// The message of the error that a read throws after the other end's last byte.
inline constexpr std::string_view end_of_stream = "the other end closed the connection";

/// These never wait, and return how many bytes moved: zero when the socket is not ready.
std::size_t write_some(int fd, std::string_view bytes);
std::size_t write_some(int fd, std::span<const Bytes> parts);
std::size_t read_some(int fd, std::span<char> into);

void write_all(int fd, std::string_view bytes, TimePoint deadline);
/// Takes memory only as bytes arrive.
std::string read_exactly(int fd, std::size_t bytes, TimePoint deadline);

}  // namespace collectives::detail
