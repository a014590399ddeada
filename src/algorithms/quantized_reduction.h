#pragma once

#include "algorithms/algorithms.h"

namespace collectives::detail::algorithms {

/// A sum or an avg for every rank, whose inputs, partial results and results all travel as QuantizedBlocks.
/// Every rank takes its result from the same blocks.
void all_reduce_quantized(const Peers& peers, const Reduction& reduction, Bytes in, MutableBytes out);

}  // namespace collectives::detail::algorithms
