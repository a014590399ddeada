// Gives each block of memory to the layer that needs it.
#pragma once

#include <optional>

#include "planner/analyze/other_work.h"
#include "planner/analyze/step_memory.h"

namespace collectives::detail {

/// Empty if the layers allocate nothing where they run. `launches` says that they launch work on a device.
/// `from` is the start of the first measured call.
std::optional<StepMemory> measure_memory(const Trace& trace, const Allocations& blocks, StepWork& work,
                                         const BackwardTimes& backward, bool launches, Nanos from);

}  // namespace collectives::detail
