// The PTX instructions that CUDA C++ has no name for. The emulation in tests/compute/cuda defines them too.
//
// In a matrix instruction all lanes of a warp take part. Lane 4g + t holds word t of row g of each piece of
// 8 rows and 16 bytes, where a word is two float16 numbers or one TF32.
#pragma once

#include <vector_types.h>

namespace collectives::detail::kernels {

/// sums += left x transpose(right). `left` has 16 rows of 32 bytes, as the pieces at the top left, bottom
/// left, top right and bottom right. `right` has 8 such rows. A lane's sums are columns 2t and 2t + 1 of row
/// g, and then of row g + 8. They are not rounded to nearest.
__device__ void mma_float16(float (&sums)[4], uint4 left, uint2 right);
__device__ void mma_tf32(float (&sums)[4], uint4 left, uint2 right);

/// Loads four pieces from shared memory. Lane 8p + r gives row r of piece p.
__device__ uint4 load_pieces(const uint4* row);
/// Also transposes each piece, as 8 x 8 float16 numbers.
__device__ uint4 load_transposed_pieces(const uint4* row);

/// From global to shared memory.
__device__ void start_copy(uint4* to, const uint4* from);
/// Waits for this thread's copies.
__device__ void finish_copies();

#ifdef __CUDACC__

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

__device__ inline void mma_float16(float (&sums)[4], uint4 left, uint2 right) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
}

__device__ inline void mma_tf32(float (&sums)[4], uint4 left, uint2 right) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
}

__device__ inline uint4 load_pieces(const uint4* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

__device__ inline uint4 load_transposed_pieces(const uint4* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

__device__ inline void start_copy(uint4* to, const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from))
               : "memory");
}

__device__ inline void finish_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

#endif

}  // namespace collectives::detail::kernels
