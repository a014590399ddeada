// Attention with an online softmax. A launch's geometry does not depend on the positions, which only the
// device knows, so one CUDA graph serves every length of context.
#pragma once

#include <type_traits>

#include "compute/cuda/cache.cuh"

namespace collectives::detail::kernels {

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
  template <Format Stored>
  __device__ void add(const Cache& cache, const uint4* tile, int count, float scale,
                      BundleMemory<HeadLimit>& memory) {
    float scores[bundle_heads] = {};
    score<Stored>(cache, tile, memory, scores);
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
    add_values<Stored>(cache, tile + chunks_per_tile(cache), count, memory);
    __syncwarp();
  }

  // Both loops issue a batch of loads before they use any, since one row of a long context has few warps to
  // hide the memory's latency. What lies past an edge counts as zero.
  template <Format Stored>
  __device__ static void score(const Cache& cache, const uint4* tile, const BundleMemory<HeadLimit>& memory,
                               float (&scores)[bundle_heads]) {
    constexpr int batch = 8;
    constexpr int quads = chunk_columns(Stored) / 4;
    const uint4* const keys = tile + lane_number();
    for (int first = 0; first < cache.chunks; first += batch) {
      uint4 loaded[batch];
#pragma unroll
      for (int step = 0; step < batch; ++step) {
        loaded[step] = first + step < cache.chunks ? __ldg(keys + (first + step) * warp_size) : uint4{};
      }
#pragma unroll
      for (int quad = 0; quad < batch * quads; ++quad) {
        const float4 key = quad_of<Stored>(loaded[quad / quads], quad % quads);
#pragma unroll
        for (int head = 0; head < bundle_heads; ++head) {
          scores[head] = add_dot(scores[head], memory.queries[head][first * quads + quad], key);
        }
      }
    }
  }

  template <Format Stored>
  __device__ void add_values(const Cache& cache, const uint4* values, int count,
                             const BundleMemory<HeadLimit>& memory) {
    using Element = std::conditional_t<Stored == Format::float32, float, std::uint16_t>;
    constexpr int batch = warp_size / lane_columns;
    for (int first = 0; first < count; first += batch) {
      Element loaded[batch][lane_columns];
#pragma unroll
      for (int step = 0; step < batch; ++step) {
        const auto* const row = reinterpret_cast<const Element*>(values + (first + step) * cache.chunks);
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
          const float value =
              Stored == Format::float32 ? loaded[step][part] : widen(loaded[step][part], Stored);
          sums[0][part] += weights.x * value;
          sums[1][part] += weights.y * value;
          sums[2][part] += weights.z * value;
          sums[3][part] += weights.w * value;
        }
      }
    }
  }
};

template <int HeadLimit>
__device__ void attend_bundle(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                              const Cache& cache, const AttentionShape& shape, const std::uint8_t* pending,
                              float* partials, Output out, BundleMemory<HeadLimit>& memory) {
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
  const std::size_t first_owner = static_cast<std::size_t>(row) * cache.kv_heads * shape.group + first_head;
  if (pending != nullptr) {
    bool needed = false;
    for (int head = 0; head < bundle_heads && head < heads; ++head)
      needed |= pending[first_owner + head] != 0;
    if (!needed) return;
  }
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
    const int count = within(position - tile * warp_size, warp_size) + 1;
    const uint4* const chunks = tile_of(cache, sequence, kv_head, tile);
    if (cache.format == Format::float32) {
      softmax.template add<Format::float32>(cache, chunks, count, shape.scale, memory);
    } else {
      softmax.template add<Format::float16>(cache, chunks, count, shape.scale, memory);
    }
  }

#pragma unroll
  for (int head = 0; head < bundle_heads; ++head) {
    if (head >= heads) break;
    const float total = across_warp(softmax.totals[head], Sum());
    float* to = row_of(out, row) + (first_head + head) * cache.head_size;
    float factor = 1 / total;
    if (shape.shares > 1) {
      to = partials + ((first_owner + head) * shape.shares + share) * (cache.head_size + 2);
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
              AttentionShape shape, const std::uint8_t* pending, float* partials, Output out) {
  __shared__ BundleMemory<64> memory[attention_warps];
  attend_bundle(queries, sequences, positions, cache, shape, pending, partials, out, memory[warp_number()]);
}
COLLECTIVES_KERNEL COLLECTIVES_LAUNCH_BOUNDS(attention_warps* warp_size, 4)
    attend_128(Input queries, const std::int32_t* sequences, const std::int32_t* positions, Cache cache,
               AttentionShape shape, const std::uint8_t* pending, float* partials, Output out) {
  __shared__ BundleMemory<128> memory[attention_warps];
  attend_bundle(queries, sequences, positions, cache, shape, pending, partials, out, memory[warp_number()]);
}
COLLECTIVES_KERNEL attend_256(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                              Cache cache, AttentionShape shape, const std::uint8_t* pending, float* partials,
                              Output out) {
  __shared__ BundleMemory<256> memory[attention_warps];
  attend_bundle(queries, sequences, positions, cache, shape, pending, partials, out, memory[warp_number()]);
}
COLLECTIVES_KERNEL attend_512(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                              Cache cache, AttentionShape shape, const std::uint8_t* pending, float* partials,
                              Output out) {
  __shared__ BundleMemory<largest_head> memory[attention_warps];
  attend_bundle(queries, sequences, positions, cache, shape, pending, partials, out, memory[warp_number()]);
}

COLLECTIVES_KERNEL merge_shares(const float* partials, int shares, const std::int32_t* sequences,
                                const std::int32_t* positions, Cache cache, const std::uint8_t* pending,
                                Output out) {
  __shared__ float largest_by_warp[most_shares / warp_size];
  __shared__ float total_by_warp[most_shares / warp_size];
  __shared__ float weights[most_shares];
  const int position = positions[blockIdx.x];
  if (!lies_in(cache, sequences[blockIdx.x], position)) return;
  if (pending != nullptr && pending[blockIdx.x * gridDim.y + blockIdx.y] == 0) return;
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
