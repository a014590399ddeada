#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/memory.h"
#include "net/tls.h"

namespace collectives::detail {

/// A connected socket, plain or under TLS. One thread at a time uses it. Failures throw as in socket.h.
class Connection {
 public:
  enum class Role { client, server };

  Connection() noexcept;
  explicit Connection(Fd socket) noexcept;
  /// handshake() must succeed before anything is read or written.
  Connection(Fd socket, const TlsKey& key, Role role);
  Connection(Connection&& other) noexcept;
  Connection& operator=(Connection&& other) noexcept;
  ~Connection();

  int fd() const noexcept { return socket_.get(); }
  explicit operator bool() const noexcept { return static_cast<bool>(socket_); }

  // These never wait.

  /// Returns whether it is done; if not, call it again once the socket is readable. Throws invalid_argument
  /// if the other end has another secret, and `system` if it speaks something else.
  bool handshake();
  /// Returns how many bytes it took. Some of them may stay in a buffer until flush() returns true.
  std::size_t write(std::span<const Bytes> parts);
  std::size_t write(std::string_view text);
  bool flush();
  /// Bytes may wait in a buffer where poll() does not see them, so read until this returns zero.
  std::size_t read(MutableBytes into);

  /// Lets reads take several TLS records from the socket at once. Encryption cannot be stopped afterwards.
  void read_ahead();
  /// Both ends call it at the same place in their streams, with nothing left to flush.
  void stop_encrypting() noexcept;

 private:
  struct Tls;

  Fd socket_;
  std::unique_ptr<Tls> tls_;
};

// These wait, and throw `timeout` at the deadline.
void shake_hands(Connection& connection, TimePoint deadline);
void write_all(Connection& connection, std::string_view bytes, TimePoint deadline);
/// Takes memory only as bytes arrive.
std::string read_exactly(Connection& connection, std::size_t bytes, TimePoint deadline);

}  // namespace collectives::detail
