// Everything a store does, apart from sockets and clocks: bytes and times go in, and actions come out.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "bootstrap/store/job_guard.h"
#include "bootstrap/store/protocol.h"
#include "bootstrap/store/round.h"
#include "bootstrap/store/server.h"

namespace collectives::detail {

/// How long a connection may take over its `hello`, pause in the middle of a request, or stay idle, and how
/// long a client that was told to come back later may stay away.
inline constexpr Milliseconds stall_limit = std::chrono::seconds(30);
/// How long a connection that has not proved the secret may be silent before it must make room for another.
inline constexpr Milliseconds handshake_grace = std::chrono::seconds(2);
/// How long a rendezvous whose ranks disagree waits after each arrival, so that stragglers hear of it too.
inline constexpr Milliseconds straggler_grace = std::chrono::seconds(2);
/// How long an application outlasts its wait, so that it is listed while the newcomer renews it.
inline constexpr Milliseconds renewal_grace = std::chrono::seconds(1);

class StoreState {
 public:
  /// A frame. One buffer serves every client that is sent the same reply.
  using Frame = std::shared_ptr<const std::string>;

  struct Action {
    ClientId client = 0;
    Frame send;  ///< May be null.
    /// Send what fits at once, and close. The state already counts the connection as closed.
    bool close = false;
  };

  StoreState(std::string_view secret, std::string ticket, const StoreLimits& limits = {},
             JobGuard guard = {});
  StoreState(const StoreState&) = delete;
  StoreState& operator=(const StoreState&) = delete;

  /// Whether one more connection may be accepted, if need be in place of one that an action closes.
  bool make_room(TimePoint now, bool descriptors_are_short);
  ClientId connect(TimePoint now);

  // These ignore a connection that is closed.
  void receive(ClientId client, std::string_view bytes, TimePoint now);
  /// The last reply has been written in full.
  void reply_sent(ClientId client, TimePoint now);
  /// Counts an unauthenticated connection's grace from that time, which may lie before it was accepted.
  void set_silent_since(ClientId client, TimePoint time);
  void handshake_failed(ClientId client, bool wrong_secret);
  void disconnect(ClientId client);

  /// Ends the waits that are due.
  void advance(TimePoint now);

  std::optional<TimePoint> next_due() const;
  /// They must not outlive this object.
  std::vector<Action> take_actions() { return std::exchange(actions_, {}); }
  /// Whether a request is in progress that a closing store should wait for.
  bool busy() const;
  bool expects_clients_back() const noexcept { return !parked_.empty(); }
  std::size_t held_bytes() const noexcept { return held_; }
  const StoreCounters& counters() const noexcept { return counters_; }

 private:
  enum class Phase {
    unauthenticated,
    ready,
    getting,
    rendezvous,
    answered,  // parked, and its rendezvous has ended
  };

  /// A session is parked when it has given up its connection and kept its claim.
  struct Session {
    Phase phase = Phase::unauthenticated;
    std::string input;        // the part of a frame that has come
    std::size_t skipped = 0;  // what is still to come of a frame that does not fit
    std::string key;          // what it waits for
    std::size_t charge = 0;   // its part of held_, apart from `input`
    std::optional<TimePoint> due;
    TimePoint deadline{};  // of the handshake's grace, or of the rendezvous
    TimePoint back_by{};   // while it is parked
    std::uint64_t claim_id = 0;
    Frame answer;
    bool has_asked = false;  // for more than `hello`
    bool watched = false;    // by the guard
    bool parked = false;
  };

  bool absorb(ClientId client, std::string_view bytes, TimePoint now);
  void handle(ClientId client, std::string_view body, TimePoint now);
  void greet(ClientId client, WireReader& reader);
  void compare_and_set(ClientId client, const std::string& key, std::string_view value,
                       const std::vector<std::string>& expected);
  void put(const std::string& key, std::string_view value);
  void get(ClientId client, const std::string& key, TimePoint deadline);
  void rendezvous(ClientId client, const std::string& key, Claim claim, TimePoint deadline, TimePoint now);
  void end_round(std::string key);
  std::vector<std::string> applications(std::string_view prefix, TimePoint now) const;
  void redirect(const std::string& key, int size, const std::vector<int>& ranks);
  Error explain_failure(const Round& round) const;

  bool is_connected(ClientId client) const;
  bool evict_unauthenticated(TimePoint now);
  bool close_idle();
  bool shed_waiter(TimePoint now);
  void close(ClientId client, Frame last_frame);
  void forget(ClientId client);

  void reply(ClientId client, Frame frame);
  void refuse(ClientId client, const std::optional<Error>& reason = std::nullopt);
  void stop_waiting(ClientId client, Session& session);
  void set_due(ClientId client, Session& session, std::optional<TimePoint> due);
  std::string take_input(Session& session);

  bool has_room(std::size_t bytes) const noexcept { return held_ + bytes <= limits_.total_bytes; }
  Error full_error() const;
  /// Counts the frame in held_ for as long as anyone, a slow reader too, keeps it.
  Frame hold(std::string frame, std::size_t extra_bytes);

  std::uint64_t secret_digest_;
  std::uint64_t instance_;
  std::string ticket_;
  StoreLimits limits_;
  JobGuard guard_;
  StoreCounters counters_;
  bool used_ = false;
  bool saw_wrong_secret_ = false;  // since the last rendezvous ended
  std::size_t held_ = 0;           // declared before the frames, whose deleters change it

  std::map<ClientId, Session> sessions_;
  std::set<std::pair<TimePoint, ClientId>> unauthenticated_;  // by the end of their grace
  std::set<std::pair<bool, ClientId>> idle_;                  // those that the guard watches come last
  std::set<ClientId> waiting_;                                // connected, and getting or in a rendezvous
  std::map<std::uint64_t, ClientId> parked_;                  // by Claim::id
  std::set<std::pair<TimePoint, ClientId>> due_;
  std::map<std::string, Frame> values_;  // each as the reply to a `get`
  std::set<std::pair<std::string, ClientId>> getters_;
  std::map<ClientId, std::pair<std::string, TimePoint>> applications_;  // each one's key, and when it lapses
  std::pair<std::string, TimePoint> last_look_;  // for applications: the prefix, and when
  std::map<std::string, Round> rounds_;
  std::map<std::string, TimePoint> round_ends_;  // for each round that disagrees, or is full but held open
  std::vector<Action> actions_;
};

}  // namespace collectives::detail
