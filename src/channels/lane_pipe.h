#pragma once

#include <memory>

#include "channels/pipe.h"
#include "channels/team_lanes.h"

namespace collectives::detail {

/// A pipe over the network. It rings `doorbell` after prepare_to_sleep().
std::unique_ptr<Pipe> make_lane_pipe(const TeamLanes& lanes, int peer, Doorbell& doorbell);

}  // namespace collectives::detail
