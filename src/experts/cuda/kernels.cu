#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "experts/cuda/kernels.h"

namespace collectives::detail::kernels {

struct alignas(16) Chunk {
  std::uint32_t words[4];
};

template <class Unit>
__device__ void copy_units(std::uint8_t* to, const std::uint8_t* from, std::size_t bytes) {
  for (std::size_t at = threadIdx.x; at < bytes / sizeof(Unit); at += blockDim.x)
    reinterpret_cast<Unit*>(to)[at] = reinterpret_cast<const Unit*>(from)[at];
}

COLLECTIVES_KERNEL copy_rows(std::uint8_t* to, const int* to_rows, const std::uint8_t* from,
                             const int* from_rows, std::size_t row_bytes) {
  to += (to_rows != nullptr ? static_cast<unsigned>(to_rows[blockIdx.x]) : blockIdx.x) * row_bytes;
  from += static_cast<unsigned>(from_rows[blockIdx.x]) * row_bytes;
  if ((reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) | row_bytes) %
          sizeof(Chunk) ==
      0) {
    copy_units<Chunk>(to, from, row_bytes);
  } else {
    copy_units<std::uint8_t>(to, from, row_bytes);
  }
}

template <class T>
__device__ void sum_row(void* out, const void* results, const int* places, const float* weights, int top_k,
                        std::size_t width) {
  const std::size_t first = std::size_t{blockIdx.x} * top_k;
  for (std::size_t at = threadIdx.x; at < width; at += blockDim.x) {
    float sum = 0;
    for (std::size_t choice = first; choice < first + top_k; ++choice) {
      if (places[choice] < 0) continue;
      const auto value = static_cast<float>(static_cast<const T*>(results)[places[choice] * width + at]);
      sum = __fadd_rn(sum, __fmul_rn(value, weights != nullptr ? weights[choice] : 1));
    }
    static_cast<T*>(out)[blockIdx.x * width + at] = static_cast<T>(sum);
  }
}

COLLECTIVES_KERNEL sum_rows(void* out, const void* results, const int* places, const float* weights,
                            int top_k, std::size_t width, RowType type) {
  if (type == RowType::float16) sum_row<__half>(out, results, places, weights, top_k, width);
  if (type == RowType::bfloat16) sum_row<__nv_bfloat16>(out, results, places, weights, top_k, width);
  if (type == RowType::float32) sum_row<float>(out, results, places, weights, top_k, width);
}

}  // namespace collectives::detail::kernels
