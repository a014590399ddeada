// Puts the blocks of every quantised format in the one layout that the kernels read.
#pragma once

#include "compute/block_formats.h"
#include "compute/cuda/kernels.h"

namespace collectives::detail {

/// All but its `data`. A row takes up to 4 bytes more than its blocks, and for Q4_K and Q5_K under 3% more.
kernels::PackedTable packed_layout(compute::Quantization format, std::size_t inputs);

/// `row` is zeroed, and has the layout's stride.
void pack_row(compute::Quantization format, std::size_t inputs, const std::uint8_t* blocks,
              std::uint8_t* row);

}  // namespace collectives::detail
