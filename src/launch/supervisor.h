#pragma once

#include "launch/launch.h"
#include "launch/nodes.h"
#include "launch/processes.h"
#include "launch/rank_setup.h"
#include "launch/signals.h"

namespace collectives::detail {

/// Starts this node's processes, and watches them, the other nodes and `signals` (which may be null) until
/// the job is over. Throws `unavailable` when a rank cannot be started.
JobResult supervise(const JobSpec& spec, const RankSetup& setup, Processes& processes, Nodes& nodes,
                    SignalFd* signals);

}  // namespace collectives::detail
