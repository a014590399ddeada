#pragma once

#include "launch/keeper.h"
#include "launch/launch.h"
#include "launch/nodes.h"
#include "launch/signals.h"

namespace collectives::detail {

/// Watches the keeper's ranks, the other nodes and `signals` (which may be null) until the job is over.
/// Throws `unavailable` when a rank cannot be started.
JobResult supervise(const JobSpec& spec, Keeper& keeper, Nodes& nodes, SignalInbox* signals);

}  // namespace collectives::detail
