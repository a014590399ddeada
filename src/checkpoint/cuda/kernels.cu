#include "checkpoint/cuda/kernels.h"

namespace collectives::detail::kernels {

/// A thread's bytes of one shard.
struct alignas(combine_bytes_per_thread) Words {
  static constexpr int count = combine_bytes_per_thread / 4;
  std::uint32_t at[count];
};

/// `Whole` says that all of the thread's bytes are there, and aligned. Otherwise only `left` may be.
template <bool Whole>
__device__ Words load_words(const std::uint8_t* from, std::size_t left) {
  Words words{};
  if constexpr (Whole) {
    words = *reinterpret_cast<const Words*>(from);
  } else {
#pragma unroll
    for (unsigned byte = 0; byte < sizeof words; ++byte) {
      if (byte < left) words.at[byte / 4] |= static_cast<std::uint32_t>(from[byte]) << byte % 4 * 8;
    }
  }
  return words;
}

template <bool Whole>
__device__ void store_words(std::uint8_t* to, std::size_t left, const Words& words) {
  if constexpr (Whole) {
    *reinterpret_cast<Words*>(to) = words;
  } else {
#pragma unroll
    for (unsigned byte = 0; byte < sizeof words; ++byte) {
      if (byte < left) to[byte] = static_cast<std::uint8_t>(words.at[byte / 4] >> byte % 4 * 8);
    }
  }
}

/// Packs the low bits of bytes 0, 2, 1 and 3 into the nibbles that __byte_perm() takes. That order is the
/// cheapest, and is put right once for each sum.
__device__ inline std::uint32_t selector(std::uint32_t bits) { return bits | bits >> 12; }
__device__ inline std::uint32_t put_in_order(std::uint32_t sum) { return __byte_perm(sum, 0, 0x3120); }

template <int Outputs, bool Whole>
__device__ void combine_words(const ShardBatch& batch, int first_shard, std::size_t offset,
                              std::size_t left) {
  Words sums[Outputs] = {};
#pragma unroll(Whole ? 4 : 1)
  for (int input = 0; input < batch.inputs; ++input) {
    const Words words = load_words<Whole>(batch.shards[first_shard + input] + offset, left);
#pragma unroll
    for (int word = 0; word < Words::count; ++word) {
      const std::uint32_t low = selector(words.at[word] & 0x07070707);
      const std::uint32_t middle = selector(words.at[word] >> 3 & 0x07070707);
      const std::uint32_t top = selector(words.at[word] >> 6 & 0x03030303);
#pragma unroll
      for (int output = 0; output < Outputs; ++output) {
        const ProductTable& table = batch.tables[input][output];
        sums[output].at[word] ^= __byte_perm(table.low[0], table.low[1], low) ^
                                 __byte_perm(table.middle[0], table.middle[1], middle) ^
                                 __byte_perm(table.top, 0, top);
      }
    }
  }
#pragma unroll
  for (int output = 0; output < Outputs; ++output) {
    std::uint8_t* const to = batch.shards[first_shard + batch.inputs + output] + offset;
    Words words = batch.accumulate ? load_words<Whole>(to, left) : Words{};
#pragma unroll
    for (int word = 0; word < Words::count; ++word) words.at[word] ^= put_in_order(sums[output].at[word]);
    store_words<Whole>(to, left, words);
  }
}

template <int Outputs>
__device__ void combine_stripe(const ShardBatch& batch) {
  const int shards = batch.inputs + Outputs;
  const int first_shard = static_cast<int>(blockIdx.y) * shards;
  std::uintptr_t addresses = 0;
  for (int shard = 0; shard < shards; ++shard) {
    addresses |= reinterpret_cast<std::uintptr_t>(batch.shards[first_shard + shard]);
  }
  const std::size_t size = batch.sizes[blockIdx.y];
  const std::size_t step = std::size_t{gridDim.x} * blockDim.x * sizeof(Words);
  for (std::size_t offset = (std::size_t{blockIdx.x} * blockDim.x + threadIdx.x) * sizeof(Words);
       offset < size; offset += step) {
    if (addresses % sizeof(Words) == 0 && size - offset >= sizeof(Words)) {
      combine_words<Outputs, true>(batch, first_shard, offset, sizeof(Words));
    } else {
      combine_words<Outputs, false>(batch, first_shard, offset, size - offset);
    }
  }
}

COLLECTIVES_KERNEL combine_shards(const __grid_constant__ ShardBatch batch) {
  static_assert(ShardBatch::most_outputs == 4);
  if (batch.outputs == 1) combine_stripe<1>(batch);
  if (batch.outputs == 2) combine_stripe<2>(batch);
  if (batch.outputs == 3) combine_stripe<3>(batch);
  if (batch.outputs == 4) combine_stripe<4>(batch);
}

}  // namespace collectives::detail::kernels
