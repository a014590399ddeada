#pragma once

#include <vector>

#include "devices/devices.h"

namespace blob {

/// The polynomial of the lowest degree that has the present frames, as one coefficient for each of their
/// symbols. `symbols` has all frames' symbols end to end, and those of absent frames are ignored. At least
/// one must be present. It takes O(C log^2 C + C L log C) products for C frames of L symbols.
std::vector<Fr> interpolate(std::vector<Fr> symbols, const std::vector<bool>& is_present,
                            TransformDevice& device, Progress& progress);

}  // namespace blob
