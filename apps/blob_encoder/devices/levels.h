// What a device needs to run a Transform as butterflies.
#pragma once

#include <vector>

#include "devices/butterfly.h"
#include "devices/devices.h"

namespace blob {

/// In the order in which they run.
std::vector<Level> levels_of(const Transform& transform);

/// Enough for a transform of `count` values: w(0), w(2), w(4) and so on. The table is kept for later calls.
std::shared_ptr<const std::vector<Fr>> twiddles_for(const Transform& transform, std::size_t count);

}  // namespace blob
