#pragma once

#include <map>
#include <vector>

#include "algorithms/exchange.h"
#include "channels/team_lanes.h"
#include "control/watch.h"

namespace collectives::detail {

/// A team's collectives on a network. The caller's thread moves the data. Ranks here are the team's.
class NetworkExchange final : public Exchange {
 public:
  NetworkExchange(const TeamLanes& lanes, Team& team);

  /// Call it before each collective.
  void bind(Watch& watch) noexcept { watch_ = &watch; }
  /// Call it when a collective throws: it forgets what was noted, and lets go of its memory.
  void abandon();

  void send(int peer, Bytes bytes) override;
  void receive(int peer, MutableBytes bytes) override;
  void await_receives() override { wait(false); }
  void await_all() override;

 private:
  struct Peer {
    Peer(const TeamLanes& lanes, int peer, Doorbell& doorbell)
        : rank(peer), lane(lanes.make(peer, TeamLanes::Use::collectives, doorbell)) {}

    bool is_writing() const noexcept { return next_send < sends.size(); }
    bool is_receiving() const noexcept { return next_receive < receives.size(); }
    bool is_done() const noexcept { return !is_receiving() && sends.empty(); }

    int rank;
    Lane lane;
    /// What is left of each. The sends are cleared once the peer has them all.
    std::vector<Bytes> sends;
    std::vector<MutableBytes> receives;
    std::size_t next_send = 0;
    std::size_t next_receive = 0;
  };

  Peer& note(int rank);
  void wait(bool for_sends);
  bool step(bool for_sends);
  static bool step(Peer& peer, bool for_sends);
  void sleep(bool for_sends);

  const TeamLanes& lanes_;
  Traffic& traffic_;
  Watch* watch_ = nullptr;
  Doorbell doorbell_;
  std::map<int, Peer> peers_;
  std::vector<Peer*> busy_;
  bool round_has_begun_ = false;
  /// Whether the worker's last sleep was long. It then sleeps at once, and leaves the core to the
  /// application.
  bool is_link_slow_ = false;
  std::vector<int> awaited_;
  Team::Subscription subscription_;
};

}  // namespace collectives::detail
