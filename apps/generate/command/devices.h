// What a rank of `collectives generate` computes on.
#pragma once

#include <collectives/compute.h>
#include <collectives/group.h>

#include "command/flags.h"

namespace collectives::tools {

/// init(), with the GPU that the rank needs.
GroupCoordinator join_with(const StageDevice& wanted);

/// A thread for each physical core, shared among the ranks that a launcher has left on the same cores or
/// under the same CPU quota. A collective.
int share_of_cores(GroupCoordinator& world);

compute::ComputeDevice open_stage_device(const StageDevice& wanted, Device of_group, int threads);

}  // namespace collectives::tools
