// Where a KV cache keeps what. Cache, in kernels.h, has the layout.
#pragma once

#include "compute/cuda/common.cuh"

namespace collectives::detail::kernels {

/// Of the keys, or of the values.
__device__ inline int chunks_per_tile(const Cache& cache) { return cache.chunks * warp_size; }

__device__ inline uint4* tile_of(const Cache& cache, int sequence, int head, int tile) {
  const std::size_t owner = static_cast<std::size_t>(sequence) * cache.kv_heads + head;
  return static_cast<uint4*>(cache.data) + (owner * cache.tiles + tile) * 2 * chunks_per_tile(cache);
}

__device__ inline bool lies_in(const Cache& cache, int sequence, int position) {
  return is_below(sequence, cache.sequences) && is_below(position, cache.capacity);
}

__device__ inline void store_element(uint4* chunk, int element, float value, Format format) {
  if (format == Format::float32) {
    reinterpret_cast<float*>(chunk)[element] = value;
  } else {
    reinterpret_cast<std::uint16_t*>(chunk)[element] = narrow(value, Format::float16);
  }
}

COLLECTIVES_KERNEL store_keys_and_values(Input keys, Input values, const std::int32_t* sequences,
                                         const std::int32_t* positions, Cache cache, Fault fault) {
  const int sequence = sequences[blockIdx.x];
  const int position = positions[blockIdx.x];
  if (!check_index(sequence, cache.sequences, IndexKind::sequence, fault) ||
      !check_index(position, cache.capacity, IndexKind::position, fault)) {
    return;
  }
  const int slot = position % warp_size;
  const int per_chunk = chunk_columns(cache.format);
  for (int column = first_column(); column < cache.kv_heads * cache.head_size; column += column_step()) {
    const float key = row_of(keys, blockIdx.x)[column];
    const float value = row_of(values, blockIdx.x)[column];
    uint4* const tile = tile_of(cache, sequence, column / cache.head_size, position / warp_size);
    const int in_head = column % cache.head_size;
    store_element(tile + in_head / per_chunk * warp_size + slot, in_head % per_chunk, key, cache.format);
    store_element(tile + chunks_per_tile(cache) + slot * cache.chunks, in_head, value, cache.format);
  }
}

}  // namespace collectives::detail::kernels
