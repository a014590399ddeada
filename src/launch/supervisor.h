#pragma once

#include "launch/launch.h"
#include "launch/nodes.h"
#include "launch/reaper.h"
#include "launch/signals.h"

namespace collectives::detail {

/// Watches the reaper's ranks, the other nodes and `signals` (which may be null) until the job is over.
/// Throws `unavailable` when a rank cannot be started.
JobResult supervise(const JobSpec& spec, Reaper& reaper, Nodes& nodes, SignalFd* signals);

}  // namespace collectives::detail
