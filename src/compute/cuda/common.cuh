// What the kernels share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "compute/cuda/kernels.h"

namespace collectives::detail::kernels {

__device__ inline int thread_number() { return static_cast<int>(threadIdx.x); }
__device__ inline int lane_number() { return thread_number() % warp_size; }
__device__ inline int warp_number() { return thread_number() / warp_size; }
__device__ inline int first_column() { return static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x); }
__device__ inline int column_step() { return static_cast<int>(gridDim.y * blockDim.x); }

template <class T>
__device__ T* row_of(Rows<T> rows, std::size_t row) {
  return rows.data + row * rows.stride;
}

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Largest {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

/// Combines each run of `Lanes` lanes, all of which get the result.
template <int Lanes = warp_size, class T, class Combine>
__device__ T across_warp(T value, Combine combine) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

/// Every thread gets the result. `by_warp` is shared memory that nothing else uses.
template <class T, int Warps, class Combine>
__device__ T across_block(T value, Combine combine, T (&by_warp)[Warps]) {
  value = across_warp(value, combine);
  if (lane_number() == 0) by_warp[warp_number()] = value;
  __syncthreads();
  value = by_warp[0];
#pragma unroll
  for (int warp = 1; warp < Warps; ++warp) value = combine(value, by_warp[warp]);
  return value;
}

__device__ inline float widen(std::uint16_t bits, Format format) {
  return format == Format::float16 ? __half2float(__ushort_as_half(bits))
                                   : __uint_as_float(static_cast<unsigned>(bits) << 16);
}
__device__ inline std::uint16_t narrow(float value, Format format) {
  return format == Format::float16 ? __half_as_ushort(__float2half_rn(value))
                                   : __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

__device__ inline unsigned float16_pair(float first, float second) {
  const __half2_raw pair = __floats2half2_rn(first, second);
  return pair.x | static_cast<unsigned>(pair.y) << 16;
}

/// The elements in 16 bytes.
__device__ constexpr int chunk_columns(Format format) { return format == Format::float32 ? 4 : 8; }

/// The first four elements of 16 bytes, or the second four.
template <Format Stored>
__device__ float4 quad_of(uint4 chunk, int which) {
  if constexpr (Stored == Format::float32) {
    return {__uint_as_float(chunk.x), __uint_as_float(chunk.y), __uint_as_float(chunk.z),
            __uint_as_float(chunk.w)};
  } else {
    const unsigned a = which == 0 ? chunk.x : chunk.z;
    const unsigned b = which == 0 ? chunk.y : chunk.w;
    return {widen(a & 0xffffU, Stored), widen(a >> 16, Stored), widen(b & 0xffffU, Stored),
            widen(b >> 16, Stored)};
  }
}

__device__ inline float power_of_two(int exponent) {
  return __uint_as_float(static_cast<unsigned>(exponent + 127) << 23);
}

__device__ inline float add_dot(float sum, float4 a, float4 b) {
  return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

__device__ inline bool is_below(int index, int limit) { return index >= 0 && index < limit; }
__device__ inline int within(int index, int limit) { return index < limit ? index : limit - 1; }

/// All threads of a row call it alike, and one reports.
__device__ inline bool check_index(int index, int limit, IndexKind kind, Fault fault) {
  if (is_below(index, limit)) return true;
  if (first_column() == 0) {
    const auto reported =
        static_cast<std::uint64_t>(limit < largest_reported_limit ? limit : largest_reported_limit);
    *static_cast<volatile std::uint64_t*>(fault.address) =
        static_cast<std::uint64_t>(kind) << 62 | reported << 32 | static_cast<std::uint32_t>(index);
  }
  return false;
}

}  // namespace collectives::detail::kernels
