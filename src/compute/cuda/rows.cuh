// The operations that take each row by itself.
#pragma once

#include "compute/cuda/common.cuh"

namespace collectives::detail::kernels {

COLLECTIVES_KERNEL embed(Table table, int table_rows, const std::int32_t* ids, Output out, int columns,
                         Fault fault) {
  const int id = ids[blockIdx.x];
  if (!check_index(id, table_rows, IndexKind::id, fault)) return;
  for (int column = first_column(); column < columns; column += column_step()) {
    const std::size_t at = id * table.stride + column;
    row_of(out, blockIdx.x)[column] =
        table.format == Format::float32
            ? static_cast<const float*>(table.data)[at]
            : widen(static_cast<const std::uint16_t*>(table.data)[at], table.format);
  }
}

COLLECTIVES_KERNEL rotate(Output heads, int pairs, const std::int32_t* positions, const float* frequencies,
                          int pairs_per_head, float scale) {
  const auto position = static_cast<float>(positions[blockIdx.x]);
  for (int pair = first_column(); pair < pairs; pair += column_step()) {
    const int in_head = pair % pairs_per_head;
    float* const first = row_of(heads, blockIdx.x) + 2 * (pair - in_head) + in_head;
    const float x = first[0];
    const float y = first[pairs_per_head];
    float sine = 0;
    float cosine = 0;
    sincosf(position * frequencies[in_head], &sine, &cosine);
    sine *= scale;
    cosine *= scale;
    first[0] = x * cosine - y * sine;
    first[pairs_per_head] = y * cosine + x * sine;
  }
}

COLLECTIVES_KERNEL gated_activation(Input gate, Input up, Output out, int columns) {
  for (int column = first_column(); column < columns; column += column_step()) {
    const float x = row_of(gate, blockIdx.x)[column];
    const float y = row_of(up, blockIdx.x)[column];
    row_of(out, blockIdx.x)[column] = x / (1 + std::exp(-x)) * y;
  }
}

COLLECTIVES_KERNEL rms_norm(Input in, const float* scale, float epsilon, Output out, int columns) {
  __shared__ float by_warp[block_threads / warp_size];
  const float* const from = row_of(in, blockIdx.x);
  float* const to = row_of(out, blockIdx.x);
  float squares = 0;
#pragma unroll 8
  for (int column = thread_number(); column < columns; column += block_threads) {
    squares += from[column] * from[column];
  }
  squares = across_block(squares, Sum(), by_warp);
  const float factor = 1 / std::sqrt(squares / static_cast<float>(columns) + epsilon);
#pragma unroll 4
  for (int column = thread_number(); column < columns; column += block_threads) {
    to[column] = from[column] * factor * __ldg(scale + column);
  }
}

/// Orders floats as integers, with both zeros equal and NaN on top. None is 0.
__device__ inline unsigned order_of(float value) {
  const unsigned bits = value == 0 ? 0 : __float_as_uint(value);
  if (std::isnan(value)) return ~0U;
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

COLLECTIVES_KERNEL arg_max(Input in, int columns, std::int32_t* out) {
  __shared__ unsigned long long by_warp[arg_max_threads / warp_size];
  const float* const row = row_of(in, blockIdx.x);
  // The complement of the column makes the first of equals the largest.
  unsigned long long best = 0;
#pragma unroll 8
  for (int column = thread_number(); column < columns; column += arg_max_threads) {
    const unsigned long long order = order_of(row[column]);
    best = Largest()(best, order << 32 | ~static_cast<unsigned>(column));
  }
  best = across_block(best, Largest(), by_warp);
  if (thread_number() == 0) out[blockIdx.x] = static_cast<std::int32_t>(~static_cast<unsigned>(best));
}

}  // namespace collectives::detail::kernels
