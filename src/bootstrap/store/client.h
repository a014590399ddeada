#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"

namespace collectives::detail {

struct StoreAddress {
  /// A name or a numeric address.
  std::string host{};
  std::uint16_t port = 0;
  /// If set, the abstract Unix socket to use instead of the host and port.
  std::string local_socket{};
  /// See StoreServerOptions::ticket.
  std::string ticket{};
};

/// "host:port", "[ipv6]:port" or "@socket".
std::string to_string(const StoreAddress& address);

struct Rendezvous {
  /// Random, the same for all who met, and new for every rendezvous.
  std::string secret;
  /// By rank.
  std::vector<std::string> payloads;
};

/// Talks to a StoreServer. Threads may call at once, and do not wait for each other.
///
/// It connects again when the store has closed its connection, and never mistakes another store at the same
/// address for its own.
///
/// Failures throw Error: `timeout` when the store is still silent 2 s after the deadline (every later call is
/// then `unavailable`), `unavailable` when it has gone away, and `invalid_argument` for a wrong secret or a
/// request past the store's limits.
class StoreClient {
 public:
  /// Retries until the server is up, and throws `timeout` at the deadline.
  StoreClient(const StoreAddress& address, std::string_view secret, TimePoint deadline);
  StoreClient(const StoreClient&) = delete;
  StoreClient& operator=(const StoreClient&) = delete;
  ~StoreClient();

  /// One attempt. Throws `unavailable` when nothing takes the connection within 2 s, no store answers on it
  /// by the deadline, or the store is used up.
  static std::unique_ptr<StoreClient> connect_once(const StoreAddress& address, std::string_view secret,
                                                   TimePoint deadline);

  void set(std::string_view key, std::string_view value, TimePoint deadline);
  /// Waits for the key, and returns nullopt at the deadline. A deadline in the past only looks.
  std::optional<std::string> get(std::string_view key, TimePoint deadline);
  /// Only looks, but waits for a busy store until the deadline.
  std::optional<std::string> peek(std::string_view key, TimePoint deadline);
  /// Returns what the key held, and sets it if that was `expected`.
  std::optional<std::string> compare_and_set(std::string_view key, const std::optional<std::string>& expected,
                                             std::string_view value, TimePoint deadline);
  /// Returns the value that the key has afterwards.
  std::string set_if_absent(std::string_view key, std::string_view value, TimePoint deadline);
  /// Whether the key existed.
  bool erase(std::string_view key, TimePoint deadline);

  /// An all-gather among `size` clients that name the same key. The store forgets a rendezvous once it has
  /// ended, so the key can be used again. A client that disconnects leaves the rendezvous, or does so
  /// within 30 s if the store had told it to come back later.
  ///
  /// Everyone who came gets the same Error, with culprits: `contract_violation` when two claim one rank
  /// or sizes or library versions differ, and `timeout` when the first deadline passes.
  Rendezvous rendezvous(std::string_view key, int rank, int size, std::string_view payload,
                        TimePoint deadline);

  /// The rest of each key under `prefix` that a connected client is waiting for. See application_prefix.
  std::vector<std::string> applications(std::string_view prefix, TimePoint deadline);
  /// Whether anyone has asked for those in the last second.
  bool is_watched(std::string_view prefix, TimePoint deadline);
  /// Fails the claims that wait in a rendezvous with place_is_vacant, if all are to some of `ranks`, of
  /// `size`.
  void redirect(std::string_view key, int size, const std::vector<int>& ranks, TimePoint deadline);

  /// A number that no other store has.
  std::uint64_t instance() const noexcept;
  /// Where the store answered.
  const StoreAddress& address() const noexcept;
  /// The numeric addresses of the two ends of the connection. Empty on a Unix socket.
  const std::string& own_address() const noexcept;
  const std::string& server_address() const noexcept;

 private:
  class Impl;
  explicit StoreClient(std::unique_ptr<Impl> impl) noexcept;

  std::unique_ptr<Impl> impl_;
};

}  // namespace collectives::detail
