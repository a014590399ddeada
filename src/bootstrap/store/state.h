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

/// How long a connection may take over its `hello`, or pause in the middle of a request.
inline constexpr Milliseconds stall_limit = std::chrono::seconds(30);
/// How long a meeting whose ranks disagree waits after each arrival, so that stragglers hear of it too.
inline constexpr Milliseconds straggler_grace = std::chrono::seconds(2);

class StoreState {
 public:
  /// A frame. One buffer serves every client that is sent the same reply.
  using Frame = std::shared_ptr<const std::string>;

  struct Action {
    ClientId client = 0;
    Frame send;  ///< May be null.
    /// The client is already forgotten: send what fits at once, and close.
    bool close = false;
  };

  StoreState(std::string token, std::string ticket, const StoreLimits& limits = {}, JobGuard guard = {});
  StoreState(const StoreState&) = delete;
  StoreState& operator=(const StoreState&) = delete;

  ClientId connect(TimePoint now);
  /// These two ignore a client that is already forgotten.
  void receive(ClientId client, std::string_view bytes, TimePoint now);
  void disconnect(ClientId client);
  /// Drops the oldest connection that has not shown the token. False if there is none.
  bool drop_stranger();
  /// Ends the waits that are due.
  void advance(TimePoint now);

  std::optional<TimePoint> next_due() const;
  /// They must not outlive this object.
  std::vector<Action> take_actions() { return std::exchange(actions_, {}); }
  /// Whether a request is in progress that a closing store should wait for.
  bool busy() const;
  std::size_t held_bytes() const noexcept { return held_; }
  const StoreCounters& counters() const noexcept { return counters_; }

 private:
  enum class Phase { stranger, ready, getting, meeting };

  struct Session {
    Phase phase = Phase::stranger;
    std::string input;        // the part of a frame that has come
    std::size_t skipped = 0;  // what is still to come of a frame that does not fit
    std::string key;          // what it waits for
    std::size_t charge = 0;   // its part of held_, apart from `input`
    std::optional<TimePoint> due;
  };

  bool absorb(ClientId client, std::string_view bytes, TimePoint now);
  void handle(ClientId client, std::string_view body, TimePoint now);
  void greet(ClientId client, WireReader& reader);
  void put(ClientId client, const std::string& key, std::string_view value, bool overwrite);
  void get(ClientId client, const std::string& key, TimePoint deadline);
  void meet(ClientId client, const std::string& key, Claim claim, TimePoint deadline, TimePoint now);
  void end_round(std::string key);

  void reply(ClientId client, Frame frame);
  void refuse(ClientId client, const std::optional<Error>& reason = std::nullopt);
  void stop_waiting(ClientId client, Session& session);
  void set_due(ClientId client, Session& session, std::optional<TimePoint> due);
  std::string take_input(Session& session);

  bool has_room(std::size_t bytes) const noexcept { return held_ + bytes <= limits_.total_bytes; }
  Error full_error() const;
  /// Counts the frame in held_ for as long as anyone, a slow reader too, keeps it.
  Frame hold(std::string frame, std::size_t extra_bytes);

  std::string token_;
  std::string ticket_;
  StoreLimits limits_;
  JobGuard guard_;
  StoreCounters counters_;
  bool used_ = false;
  std::size_t held_ = 0;  // declared before the frames, whose deleters change it

  std::map<ClientId, Session> sessions_;
  std::set<ClientId> strangers_;
  std::set<std::pair<TimePoint, ClientId>> due_;
  std::map<std::string, Frame> values_;  // each as the reply to a `get`
  std::set<std::pair<std::string, ClientId>> getters_;
  std::map<std::string, Round> rounds_;
  std::map<std::string, TimePoint> round_ends_;  // for each round that disagrees, or is full but held open
  std::vector<Action> actions_;
};

}  // namespace collectives::detail
