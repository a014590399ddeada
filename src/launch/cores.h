#pragma once

#include <vector>

namespace collectives::detail {

/// The numbers of logical CPUs.
using CpuList = std::vector<int>;

/// The CPUs that this thread may use, one list for each physical core, with a socket's cores together.
std::vector<CpuList> allowed_cores();

/// Disjoint shares that use every CPU: of whole cores if each rank can have one, and otherwise of logical
/// CPUs. Empty when there are more ranks than those.
std::vector<CpuList> share_cores(const std::vector<CpuList>& cores, int ranks);

}  // namespace collectives::detail
