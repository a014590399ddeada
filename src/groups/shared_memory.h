#pragma once

#include <map>

#include "base/memory.h"
#include "control/watch.h"

namespace collectives::detail {

/// One region for each of some ranks of a host, by rank.
struct Region {
  Mapping mapping;
  std::size_t bytes = 0;
};
using Regions = std::map<int, Region>;

/// Makes this rank's region, and maps those of `peers`, which are other ranks of its host that do the same.
Regions share_regions(std::span<const int> peers, std::size_t bytes, Mapping::Use own_use,
                      Mapping::Use peers_use, Watch& watch);

}  // namespace collectives::detail
