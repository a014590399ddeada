#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "net/connection.h"
#include "net/event_loop.h"

namespace collectives::detail {

/// Gives a pair of ranks at most one connection for each purpose, whichever end asks, or both.
///
/// Both ends prove the secret, by TLS or on a Unix socket by a keyed hash, and the caller says who it is and
/// whom it wants. Several sockets may get that far, from both ends and over several addresses. The lower rank
/// chooses the first, and says so on it.
class Connector {
 public:
  enum class Purpose : std::uint32_t { control, data, lifeline };

  struct Endpoint {
    /// Numeric, best first.
    std::vector<std::string> addresses{};
    std::uint16_t port = 0;
    /// If set, the abstract Unix socket to use instead.
    std::string local_socket{};
  };

  /// The functions run on the loop's thread.
  struct Setup {
    int rank = 0;
    int size = 0;
    std::string secret{};
    int tcp_listener = -1;
    int local_listener = -1;
    std::function<Endpoint(int peer, Purpose)> locate{};
    std::function<void(int peer, Purpose, Connection)> on_connected{};
    /// The peer may still connect from its side afterwards.
    std::function<void(int peer, Purpose, const std::string& why)> on_failed{};
  };

  /// Construct it before the loop starts.
  Connector(EventLoop& loop, Setup setup);

  /// From any thread.
  void connect(int peer, Purpose purpose);
  /// From any thread. Throws `system` if connections have been waiting for want of descriptors.
  void check_descriptors() const;

  // On the loop's thread.

  /// Starts the attempts that are due, and drops silent strangers.
  void tick();
  /// The peers whose hosts do not answer this rank's attempts.
  std::vector<int> unanswered() const;

 private:
  using Pair = std::pair<int, Purpose>;
  using Proof = std::array<char, 32>;

  struct Greeting {
    std::int32_t from = 0;
    std::int32_t to = 0;
    Purpose purpose = Purpose::control;
    Proof proof{};
  };
  struct Attempt {
    enum class Stage { connecting, handshake, greeting, answer };

    Stage stage;
    bool is_local = false;
    /// Unknown until a caller has greeted.
    std::optional<Pair> pair{};
    /// Which of the peer's addresses this rank dialled, if it did.
    std::optional<std::size_t> address{};
    TimePoint started = Clock::now();
    Fd socket{};  // while connecting
    Connection connection{};
    std::string inbox{};
    std::optional<EventLoop::Watcher> watcher{};
  };
  using AttemptRef = std::list<Attempt>::iterator;
  /// This rank's wish for a connection.
  struct Request {
    Endpoint endpoint;
    TimePoint started = Clock::now();
    TimePoint last_dial{};
    std::size_t next_address = 0;
    /// Since the last time that all addresses had failed.
    std::size_t refusals = 0;
    std::string problems{};
  };
  struct Listener {
    int socket;
    bool is_local;
    std::optional<EventLoop::Watcher> watcher{};
    bool is_blocked = false;
  };

  void accept(Listener& listener);
  bool drop_oldest_stranger(Milliseconds older_than);
  void advance(const Pair& pair);
  bool dial(const Pair& pair, Request& request);
  void step(AttemptRef attempt);
  /// Returns whether the connection was chosen.
  bool converse(Attempt& attempt);
  void fail(AttemptRef attempt, int error_number, std::string_view why);
  void note_problem(Request& request, std::size_t address, int error_number, std::string_view why);
  Proof proof(std::string_view role, int listener, bool is_local) const;
  const TlsKey& key();

  EventLoop& loop_;
  Setup setup_;
  std::optional<TlsKey> key_;
  std::array<Listener, 2> listeners_;
  std::list<Attempt> attempts_;
  std::map<Pair, Request> requests_;
  std::set<Pair> connected_;
  /// The error number of the lack, and for how many ticks it has lasted.
  int shortage_ = 0;
  int short_ticks_ = 0;
  std::atomic<int> lasting_shortage_{0};
};

}  // namespace collectives::detail
