#pragma once

#include "base/hash.h"
#include "channels/network.h"
#include "control/team.h"

namespace collectives::detail {

/// A team's place on a network. Ranks here are the team's.
class TeamLanes {
 public:
  enum class Use : std::uint64_t { collectives, transfer_frames, transfer_data };

  TeamLanes(Network& network, const Team& team)
      : network_(network),
        team_(team),
        claims_{network.open(id(Use::collectives)), network.open(id(Use::transfer_frames)),
                network.open(id(Use::transfer_data))} {}

  /// There is at most one for each peer and use, and this object outlives it.
  Lane make(int peer, Use use, Doorbell& doorbell) const {
    return {network_, team_.plane_ranks()[peer], id(use), doorbell};
  }

 private:
  Network::LaneId id(Use use) const noexcept { return mix(team_.id(), static_cast<std::uint64_t>(use)); }

  Network& network_;
  const Team& team_;
  std::array<std::shared_ptr<void>, 3> claims_;
};

}  // namespace collectives::detail
