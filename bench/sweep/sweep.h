#pragma once

#include <collectives/communicator.h>

#include <ostream>
#include <string_view>

#include "sweep/options.h"
#include "sweep/platform.h"

namespace collectives::bench {

/// Every rank calls this; rank 0 prints to `out`. `control` carries the ranks' timings, in CPU buffers.
/// Returns the exit status, the same on all ranks: 1 if a result was wrong, and otherwise 0.
int run_sweep(const Options& options, Communicator& control, Platform& platform, std::string_view backend,
              std::ostream& out);

}  // namespace collectives::bench
