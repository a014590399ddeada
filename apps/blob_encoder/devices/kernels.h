// The GPU's kernels. Each has a thread for each of `count` items.
#pragma once

#include "devices/butterfly.h"

#ifdef __CUDACC__
#define BLOB_KERNEL extern "C" __global__
#else
#define BLOB_KERNEL extern "C"
#endif

namespace blob::kernels {

inline constexpr unsigned block_threads = 64;

BLOB_KERNEL void transform_symbols(std::size_t count, Fr* values, const Fr* twiddles, Level level);
BLOB_KERNEL void transform_points(std::size_t count, G1* values, const Fr* twiddles, Level level);

BLOB_KERNEL void multiply_g1(std::size_t count, const G1Affine* points, const Fr* scalars, G1* products);
BLOB_KERNEL void multiply_g2(std::size_t count, const G2Affine* points, const Fr* scalars, G2* products);

/// For each run of `terms` points of `from`, writes a run of (terms + 1) / 2 sums of neighbours.
BLOB_KERNEL void halve_g1(std::size_t count, const G1* from, std::size_t terms, G1* to);
BLOB_KERNEL void halve_g2(std::size_t count, const G2* from, std::size_t terms, G2* to);

}  // namespace blob::kernels
