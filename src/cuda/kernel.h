// For the header that declares a folder's kernels. Three compilers read that header: nvcc, the host's for
// the types of a launch's arguments, and the host's again for the emulation in tests/compute/cuda.
#pragma once

#ifdef __CUDACC__
#define COLLECTIVES_KERNEL extern "C" __global__ void
#define COLLECTIVES_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
#else
#define COLLECTIVES_KERNEL void
#define COLLECTIVES_LAUNCH_BOUNDS(threads, blocks)
#endif

namespace collectives::detail {

inline constexpr int warp_size = 32;

/// A kernel's parameter that points to pinned memory of the host. Every plain pointer, and the member `data`
/// of a struct, points to device memory.
template <class T>
struct Pinned {
  T* address;
};

}  // namespace collectives::detail
