// Large reductions in a group that is one clique. They do what reduce() and reduce_scatter() do.
#pragma once

#include "algorithms/algorithms.h"

namespace collectives::detail::algorithms {

void reduce_in_clique(const Peers& peers, const Reduction& reduction, Bytes in, MutableBytes out, int root);
void reduce_scatter_in_clique(const Peers& peers, const Reduction& reduction, std::span<const Bytes> blocks,
                              MutableBytes out);

}  // namespace collectives::detail::algorithms
