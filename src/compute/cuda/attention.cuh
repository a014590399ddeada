// Attention with an online softmax. A launch's geometry does not depend on the positions, which only the
// device knows, so one CUDA graph serves every length of context.
#pragma once

#include "compute/cuda/common.cuh"

namespace collectives::detail::kernels {

/// Of the keys, or of the values.
__device__ inline int floats_per_tile(const Cache& cache) { return cache.quads * 4 * warp_size; }

__device__ inline float* tile_of(const Cache& cache, int sequence, int head, int tile) {
  const std::size_t owner = static_cast<std::size_t>(sequence) * cache.kv_heads + head;
  return cache.data + (owner * cache.tiles + tile) * 2 * floats_per_tile(cache);
}

__device__ inline bool lies_in(const Cache& cache, int sequence, int position) {
  return is_below(sequence, cache.sequences) && is_below(position, cache.capacity);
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
  for (int column = first_column(); column < cache.kv_heads * cache.head_size; column += column_step()) {
    const float key = row_of(keys, blockIdx.x)[column];
    const float value = row_of(values, blockIdx.x)[column];
    float* const tile = tile_of(cache, sequence, column / cache.head_size, position / warp_size);
    const int in_head = column % cache.head_size;
    tile[(in_head / 4 * warp_size + slot) * 4 + in_head % 4] = key;
    tile[floats_per_tile(cache) + slot * cache.quads * 4 + in_head] = value;
  }
}

/// A warp's shared memory.
template <int HeadLimit>
struct BundleMemory {
  float4 queries[bundle_heads][HeadLimit / 4];
  /// For each position of a tile, a weight for each head.
  float4 weights[warp_size];
};
static_assert(bundle_heads == 4);

/// The softmax of one bundle. A lane scores one position of each tile, and sums every 32nd column of the
/// values.
template <int HeadLimit>
struct Softmax {
  static constexpr int lane_columns = HeadLimit / warp_size;

  float largest[bundle_heads] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  /// Of this lane's positions only.
  float totals[bundle_heads] = {};
  float sums[bundle_heads][lane_columns] = {};

  /// Takes in the first `count` positions of a tile. The others may hold anything.
  __device__ void add(const Cache& cache, const float* tile, int count, float scale,
                      BundleMemory<HeadLimit>& memory) {
    float scores[bundle_heads] = {};
    score(cache, tile, memory, scores);
#pragma unroll
    for (int head = 0; head < bundle_heads; ++head) {
      const float scaled = lane_number() < count ? scores[head] * scale : -INFINITY;
      const float top = Largest()(largest[head], across_warp(scaled, Largest()));
      const float decay = std::exp(largest[head] - top);
      largest[head] = top;
      scores[head] = std::exp(scaled - top);
      totals[head] = totals[head] * decay + scores[head];
#pragma unroll
      for (float& sum : sums[head]) sum *= decay;
    }
    memory.weights[lane_number()] = {scores[0], scores[1], scores[2], scores[3]};
    __syncwarp();
    add_values(cache, tile + floats_per_tile(cache), count, memory);
    __syncwarp();
  }

  // Both loops issue a batch of loads before they use any, since one row of a long context has few warps to
  // hide the memory's latency. What lies past an edge counts as zero.
  __device__ static void score(const Cache& cache, const float* tile, const BundleMemory<HeadLimit>& memory,
                               float (&scores)[bundle_heads]) {
    constexpr int batch = 8;
    const float4* const keys = reinterpret_cast<const float4*>(tile) + lane_number();
    for (int first = 0; first < cache.quads; first += batch) {
      float4 loaded[batch];
#pragma unroll
      for (int step = 0; step < batch; ++step) {
        loaded[step] = first + step < cache.quads ? __ldg(keys + (first + step) * warp_size) : float4{};
      }
#pragma unroll
      for (int step = 0; step < batch; ++step) {
#pragma unroll
        for (int head = 0; head < bundle_heads; ++head) {
          scores[head] = add_dot(scores[head], memory.queries[head][first + step], loaded[step]);
        }
      }
    }
  }

  __device__ void add_values(const Cache& cache, const float* values, int count,
                             const BundleMemory<HeadLimit>& memory) {
    constexpr int batch = warp_size / lane_columns;
    for (int first = 0; first < count; first += batch) {
      float loaded[batch][lane_columns];
#pragma unroll
      for (int step = 0; step < batch; ++step) {
        const float* const row = values + (first + step) * cache.quads * 4;
#pragma unroll
        for (int part = 0; part < lane_columns; ++part) {
          const int column = part * warp_size + lane_number();
          loaded[step][part] = first + step < count && column < cache.head_size ? __ldg(row + column) : 0;
        }
      }
#pragma unroll
      for (int step = 0; step < batch; ++step) {
        const float4 weights = memory.weights[first + step];
#pragma unroll
        for (int part = 0; part < lane_columns; ++part) {
          sums[0][part] += weights.x * loaded[step][part];
          sums[1][part] += weights.y * loaded[step][part];
          sums[2][part] += weights.z * loaded[step][part];
          sums[3][part] += weights.w * loaded[step][part];
        }
      }
    }
  }
};

template <int HeadLimit>
__device__ void attend_bundle(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                              const Cache& cache, const AttentionShape& shape, float* partials, Output out,
                              BundleMemory<HeadLimit>& memory) {
  const int warp = static_cast<int>(blockIdx.x) * attention_warps + warp_number();
  // A prompt's last rows have the most to do, so they start first.
  const int row = shape.rows - 1 - warp / shape.bundles;
  if (row < 0) return;
  const int sequence = sequences[row];
  const int position = positions[row];
  const auto share = static_cast<int>(blockIdx.z);
  if (!lies_in(cache, sequence, position) || share > position / warp_size) return;

  const auto kv_head = static_cast<int>(blockIdx.y);
  const int in_group = warp % shape.bundles * bundle_heads;
  const int first_head = kv_head * shape.group + in_group;
  const int heads = shape.group - in_group;
#pragma unroll
  for (int head = 0; head < bundle_heads; ++head) {
#pragma unroll
    for (int part = 0; part < HeadLimit / warp_size; ++part) {
      const int column = part * warp_size + lane_number();
      reinterpret_cast<float*>(memory.queries[head])[column] =
          head < heads && column < cache.head_size
              ? __ldg(row_of(queries, row) + (first_head + head) * cache.head_size + column)
              : 0;
    }
  }
  __syncwarp();

  Softmax<HeadLimit> softmax;
  for (int tile = share; tile <= position / warp_size; tile += shape.shares) {
    const int left = position + 1 - tile * warp_size;
    softmax.add(cache, tile_of(cache, sequence, kv_head, tile), left < warp_size ? left : warp_size,
                shape.scale, memory);
  }

#pragma unroll
  for (int head = 0; head < bundle_heads; ++head) {
    if (head >= heads) break;
    const float total = across_warp(softmax.totals[head], Sum());
    float* to = row_of(out, row) + (first_head + head) * cache.head_size;
    float factor = 1 / total;
    if (shape.shares > 1) {
      const int owner = row * cache.kv_heads * shape.group + first_head + head;
      to = partials + (owner * shape.shares + share) * (cache.head_size + 2);
      factor = 1;
      if (lane_number() == 0) {
        to[cache.head_size] = softmax.largest[head];
        to[cache.head_size + 1] = total;
      }
    }
#pragma unroll
    for (int part = 0; part < HeadLimit / warp_size; ++part) {
      const int column = part * warp_size + lane_number();
      if (column < cache.head_size) to[column] = softmax.sums[head][part] * factor;
    }
  }
}

COLLECTIVES_KERNEL COLLECTIVES_LAUNCH_BOUNDS(attention_warps* warp_size, 4)
    attend_64(Input queries, const std::int32_t* sequences, const std::int32_t* positions, Cache cache,
              AttentionShape shape, float* partials, Output out) {
  __shared__ BundleMemory<64> memory[attention_warps];
  attend_bundle(queries, sequences, positions, cache, shape, partials, out, memory[warp_number()]);
}
COLLECTIVES_KERNEL COLLECTIVES_LAUNCH_BOUNDS(attention_warps* warp_size, 4)
    attend_128(Input queries, const std::int32_t* sequences, const std::int32_t* positions, Cache cache,
               AttentionShape shape, float* partials, Output out) {
  __shared__ BundleMemory<128> memory[attention_warps];
  attend_bundle(queries, sequences, positions, cache, shape, partials, out, memory[warp_number()]);
}
COLLECTIVES_KERNEL attend_256(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                              Cache cache, AttentionShape shape, float* partials, Output out) {
  __shared__ BundleMemory<256> memory[attention_warps];
  attend_bundle(queries, sequences, positions, cache, shape, partials, out, memory[warp_number()]);
}
COLLECTIVES_KERNEL attend_512(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                              Cache cache, AttentionShape shape, float* partials, Output out) {
  __shared__ BundleMemory<largest_head> memory[attention_warps];
  attend_bundle(queries, sequences, positions, cache, shape, partials, out, memory[warp_number()]);
}

COLLECTIVES_KERNEL merge_shares(const float* partials, int shares, const std::int32_t* sequences,
                                const std::int32_t* positions, Cache cache, Output out) {
  __shared__ float largest_by_warp[most_shares / warp_size];
  __shared__ float total_by_warp[most_shares / warp_size];
  __shared__ float weights[most_shares];
  const int position = positions[blockIdx.x];
  if (!lies_in(cache, sequences[blockIdx.x], position)) return;
  const int tiles = position / warp_size + 1;
  const int used = tiles < shares ? tiles : shares;
  const int stride = cache.head_size + 2;
  const float* const first = partials + (blockIdx.x * gridDim.y + blockIdx.y) * shares * stride;

  const int mine = thread_number();
  const float largest = mine < used ? first[mine * stride + cache.head_size] : -INFINITY;
  const float total = mine < used ? first[mine * stride + cache.head_size + 1] : 0;
  const float weight = std::exp(largest - across_block(largest, Largest(), largest_by_warp));
  weights[mine] = weight;
  // The barrier in across_block() publishes the weights too.
  const float whole = across_block(total * weight, Sum(), total_by_warp);
  for (int column = mine; column < cache.head_size; column += most_shares) {
    float sum = 0;
#pragma unroll 16
    for (int share = 0; share < used; ++share) sum += weights[share] * first[share * stride + column];
    row_of(out, blockIdx.x)[blockIdx.y * cache.head_size + column] = sum / whole;
  }
}

}  // namespace collectives::detail::kernels
