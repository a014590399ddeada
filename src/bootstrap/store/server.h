#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/log.h"

namespace collectives::detail {

struct StoreServerOptions {
  enum class Scope {
    loopback,        ///< 127.0.0.1, and ::1 where the machine has it.
    all_interfaces,  ///< IPv4 and IPv6.
    local_socket,    ///< An abstract Unix socket, for this user alone.
  };
  Scope scope = Scope::loopback;
  /// Zero picks a free one.
  std::uint16_t port = 0;
  /// The name for Scope::local_socket, without the leading zero byte.
  std::string local_socket{};
  /// Clients must have the same one. It may be empty only on a Unix socket.
  std::string secret{};
  /// Makes the store single-use. A client that shows a ticket is admitted only if it is this one and no
  /// rendezvous has ended yet, so an address left over from an earlier world is refused at once.
  std::string ticket{};
  /// Reserves each rendezvous whose key starts with this for the hosting process's job. See JobGuard.
  std::string guarded_prefix{};
  /// Holds such a rendezvous open until every client that was retrying when the store came up has had its
  /// turn.
  bool waits_for_duplicates = false;
  Logger logger{};
};

inline StoreServerOptions::Scope tcp_scope(bool is_for_one_host) {
  return is_for_one_host ? StoreServerOptions::Scope::loopback : StoreServerOptions::Scope::all_interfaces;
}

struct StoreCounters {
  std::uint64_t connections = 0;  ///< Accepted so far.
  std::uint64_t refusals = 0;     ///< Connections dropped for what they sent or failed to send.
  std::uint64_t deferrals = 0;    ///< Times that a client was told to come back later.
  std::uint64_t requests = 0;
  std::uint64_t bytes_received = 0;
};

/// A key-value store, served by a thread of its own. A forked child keeps none of its sockets, and
/// may destroy its copy.
///
/// It leaves the process the last 128 descriptors under its limit, or half of a limit below 256. Past that,
/// it closes idle connections, and tells clients that wait to come back later.
class StoreServer {
 public:
  /// Listens before it returns. Throws `unavailable` when the port or name is taken.
  explicit StoreServer(const StoreServerOptions& options);
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;
  /// Waits a few seconds at most for unsent replies and requests in progress, but not for idle clients.
  ~StoreServer();

  /// Zero on a Unix socket.
  std::uint16_t port() const noexcept;
  StoreCounters counters() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace collectives::detail
