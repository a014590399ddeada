// Attention on tensor cores, in the manner of FlashAttention-2. cuBLAS and cuDNN do not serve: they need to
// be told which rows share a sequence, and only the device knows.
//
// A query is one head of one row. A block takes consecutive queries that share a head of keys, 16 to a warp,
// and streams that head through shared memory. It leaves to attention.cuh what it cannot do well: rows of
// several sequences, an index out of range, and any result that is not finite. The last is needed because a
// later position's weight of 0 does not hide its value if that is infinite.
#pragma once

#include "compute/cuda/cache.cuh"
#include "compute/cuda/instructions.cuh"

namespace collectives::detail::kernels {

/// The positions that a block takes in at one time. Heads are padded with zeros to HeadLimit.
template <int HeadLimit, Format Stored>
struct Window {
  static constexpr int chunks = HeadLimit / chunk_columns(Stored);
  static constexpr int positions = Stored == Format::float32 ? warp_size : 2 * warp_size;
  static constexpr int threads = prompt_warps * warp_size;

  uint4 keys[chunks][positions];
  /// The spare chunk puts neighbouring positions in different banks.
  uint4 values[positions][chunks + 1];

  // In both, what follows the first `count` positions may be stale, or past the cache, and becomes zeros.
  __device__ void start_keys(const Cache& cache, const uint4* tiles, int count) {
    constexpr int step = threads / positions;
    const int position = thread_number() % positions;
    const int chunk = thread_number() / positions;
    const int at = tile_offset(cache, position) + chunk * warp_size + position % warp_size;
#pragma unroll
    for (int more = 0; more < chunks; more += step) {
      if (position < count && more < cache.chunks - chunk) {
        start_copy(&keys[chunk + more][position], tiles + at + more * warp_size);
      } else {
        keys[chunk + more][position] = {};
      }
    }
  }
  __device__ void start_values(const Cache& cache, const uint4* tiles, int count) {
    constexpr int step = threads / chunks;
    const int position = thread_number() / chunks;
    const int chunk = thread_number() % chunks;
    const int left = chunk < cache.chunks ? count - position : 0;
    const uint4* const first = tiles + (warp_size + position) * cache.chunks + chunk;
#pragma unroll
    for (int more = 0; more < positions; more += step) {
      if (more < left) {
        start_copy(&values[position + more][chunk],
                   first + tile_offset(cache, more) + more % warp_size * cache.chunks);
      } else {
        values[position + more][chunk] = {};
      }
    }
  }
  static_assert(chunks % (threads / positions) == 0 && warp_size % (threads / chunks) == 0);

  __device__ static int tile_offset(const Cache& cache, int position) {
    return position / warp_size * 2 * chunks_per_tile(cache);
  }
};

/// Two TF32 numbers whose sum has 22 bits of a float32, over its whole range.
struct Tf32Parts {
  __device__ explicit Tf32Parts(unsigned bits)
      : high((bits + 0x1000U) & kept),
        low(__float_as_uint(__uint_as_float(bits) - __uint_as_float(high)) & kept) {}

  static constexpr unsigned kept = 0xffffe000U;
  unsigned high;
  unsigned low;
};

/// As mma_float16(), for words of either format.
template <Format Stored>
__device__ void multiply_add(float (&sums)[4], uint4 left, uint2 right) {
  if constexpr (Stored == Format::float16) {
    mma_float16(sums, left, right);
  } else {
    const Tf32Parts a[] = {Tf32Parts(left.x), Tf32Parts(left.y), Tf32Parts(left.z), Tf32Parts(left.w)};
    const Tf32Parts b[] = {Tf32Parts(right.x), Tf32Parts(right.y)};
    // Tensor cores truncate, which would bias a long sum, so that is kept outside them.
    float products[4] = {};
    mma_tf32(products, {a[0].low, a[1].low, a[2].low, a[3].low}, {b[0].high, b[1].high});
    mma_tf32(products, {a[0].high, a[1].high, a[2].high, a[3].high}, {b[0].low, b[1].low});
    mma_tf32(products, {a[0].high, a[1].high, a[2].high, a[3].high}, {b[0].high, b[1].high});
#pragma unroll
    for (int at = 0; at < 4; ++at) sums[at] += products[at];
  }
}

/// The 16 queries of a warp. Four lanes share queries g and g + 8, which `side` tells apart.
template <int HeadLimit, Format Stored>
struct WarpQueries {
  using Memory = Window<HeadLimit, Stored>;
  using Scores = float[Memory::positions / 8][4];

  uint4 words[Memory::chunks / 2];
  float largest[2] = {-INFINITY, -INFINITY};
  /// Of this lane's positions only.
  float totals[2] = {};
  float sums[HeadLimit / 8][4] = {};

  __device__ static int in_quad() { return lane_number() % 4; }

  __device__ void load(const float* top, const float* bottom, int head_size) {
    const auto word = [head_size](const float* query, int chunk) {
      const auto element = [=](int column) { return column < head_size ? __ldg(query + column) : 0; };
      const int at = 4 * chunk + in_quad();
      return Stored == Format::float32 ? __float_as_uint(element(at))
                                       : float16_pair(element(2 * at), element(2 * at + 1));
    };
#pragma unroll
    for (int at = 0; at < Memory::chunks; at += 2)
      words[at / 2] = {word(top, at), word(bottom, at), word(top, at + 1), word(bottom, at + 1)};
  }

  __device__ void score(const Memory& window, Scores& scores) const {
    const int lane = lane_number();
#pragma unroll
    for (int chunk = 0; chunk < Memory::chunks; chunk += 2) {
#pragma unroll
      for (int run = 0; run < Memory::positions / 8; run += 2) {
        const uint4 keys = load_pieces(&window.keys[chunk + lane / 8 % 2][8 * (run + lane / 16) + lane % 8]);
        multiply_add<Stored>(scores[run], words[chunk / 2], {keys.x, keys.y});
        multiply_add<Stored>(scores[run + 1], words[chunk / 2], {keys.z, keys.w});
      }
    }
  }

  /// Turns the scores of the first `count` positions into weights, and the others into zeros.
  __device__ void weigh(int side, int count, float scale, Scores& scores) {
    constexpr float log2_e = 1.44269504F;
    float top = largest[side];
#pragma unroll
    for (int at = 0; at < Memory::positions / 4; ++at) {
      float& score = scores[at / 2][2 * side + at % 2];
      if (at / 2 * 8 + at % 2 >= count - 2 * in_quad()) score = -INFINITY;
      top = std::fmax(top, score);
    }
    top = across_warp<4>(top, Largest());
    const float decay = std::exp2((largest[side] - top) * (scale * log2_e));
    largest[side] = top;
    totals[side] *= decay;
#pragma unroll
    for (int at = 0; at < Memory::positions / 4; ++at) {
      float& score = scores[at / 2][2 * side + at % 2];
      score = std::exp2((score - top) * (scale * log2_e));
      totals[side] += score;
    }
#pragma unroll
    for (int at = 0; at < HeadLimit / 4; ++at) sums[at / 2][2 * side + at % 2] *= decay;
  }

  __device__ void add_values(const Memory& window, const Scores& weights) {
    const int lane = lane_number();
    if constexpr (Stored == Format::float16) {
#pragma unroll
      for (int run = 0; run < Memory::positions / 8; run += 2) {
        const auto pair = [&](int of, int at) { return float16_pair(weights[of][at], weights[of][at + 1]); };
        const uint4 left{pair(run, 0), pair(run, 2), pair(run + 1, 0), pair(run + 1, 2)};
#pragma unroll
        for (int chunk = 0; chunk < Memory::chunks; chunk += 2) {
          const uint4 values = load_transposed_pieces(&window.values[8 * run + lane % 16][chunk + lane / 16]);
          multiply_add<Stored>(sums[chunk], left, {values.x, values.y});
          multiply_add<Stored>(sums[chunk + 1], left, {values.z, values.w});
        }
      }
    } else {
      // A lane has the weights of positions 2t and 2t + 1, so the even ones make one piece and the odd
      // another.
#pragma unroll
      for (int run = 0; run < Memory::positions / 8; ++run) {
        const auto weight = [&](int at) { return __float_as_uint(weights[run][at]); };
        const uint4 left{weight(0), weight(2), weight(1), weight(3)};
        const auto* const even = reinterpret_cast<const unsigned*>(window.values[8 * run + 2 * in_quad()]);
        const auto* const odd = reinterpret_cast<const unsigned*>(window.values[8 * run + 2 * in_quad() + 1]);
#pragma unroll
        for (int column = 0; column < HeadLimit; column += 8)
          multiply_add<Stored>(sums[column / 8], left, {even[column + lane / 4], odd[column + lane / 4]});
      }
    }
  }

  /// Writes the first `columns` of a query's results, and returns whether all of them are finite.
  __device__ bool store(int side, float* out, int columns) const {
    const float factor = 1 / across_warp<4>(totals[side], Sum());
    int spoiled = 0;
#pragma unroll
    for (int at = 0; at < HeadLimit / 4; ++at) {
      const int column = at / 2 * 8 + 2 * in_quad() + at % 2;
      const float result = sums[at / 2][2 * side + at % 2] * factor;
      if (column < columns) out[column] = result;
      if (!(std::fabs(result) < INFINITY)) spoiled = 1;
    }
    return across_warp<4>(spoiled, Largest()) == 0;
  }
};

/// One more than the last position of some rows, or 0 unless they all lie in one sequence of the cache.
__device__ inline int shared_length(const std::int32_t* sequences, const std::int32_t* positions,
                                    const Cache& cache, int first_row, int last_row) {
  int last = 0;
  for (int row = first_row + lane_number(); row <= last_row; row += warp_size) {
    const bool fits =
        sequences[row] == sequences[first_row] && lies_in(cache, sequences[row], positions[row]);
    last = Largest()(last, fits ? positions[row] : cache.capacity);
  }
  last = across_warp(last, Largest());
  return last < cache.capacity ? last + 1 : 0;
}

template <int HeadLimit, Format Stored>
__device__ void attend_prompt(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                              const Cache& cache, const AttentionShape& shape, std::uint8_t* pending,
                              Output out) {
  using Queries = WarpQueries<HeadLimit, Stored>;
  using Memory = typename Queries::Memory;
  __shared__ Memory window;

  // A prompt's last rows have the most to do, so they start first.
  const auto block = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int kv_head = block % cache.kv_heads;
  const int first_query = block / cache.kv_heads * prompt_queries;
  const int last_query = within(first_query + prompt_queries - 1, shape.rows * shape.group);
  // Queries past the last one repeat it, and write nothing.
  bool exists[2];
  int rows[2];
  int heads[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int query = first_query + 16 * warp_number() + 8 * side + lane_number() / 4;
    exists[side] = query <= last_query;
    rows[side] = within(query, last_query + 1) / shape.group;
    heads[side] = kv_head * shape.group + within(query, last_query + 1) % shape.group;
  }
  const auto report = [&](int side, bool done) {
    if (exists[side] && Queries::in_quad() == 0)
      pending[rows[side] * cache.kv_heads * shape.group + heads[side]] = done ? 0 : 1;
  };
  const int length =
      shared_length(sequences, positions, cache, first_query / shape.group, last_query / shape.group);
  if (length == 0) {
    report(0, false);
    report(1, false);
    return;
  }

  const uint4* tiles = tile_of(cache, sequences[rows[0]], kv_head, 0);
  window.start_keys(cache, tiles, length);
  Queries mine;
  mine.load(row_of(queries, rows[0]) + heads[0] * cache.head_size,
            row_of(queries, rows[1]) + heads[1] * cache.head_size, cache.head_size);
  const int lengths[2] = {positions[rows[0]] + 1, positions[rows[1]] + 1};
  // The values arrive while the keys are in use, and the next keys while the values are. Each barrier
  // publishes the one and frees the other.
  for (int first = 0; first < length; first += Memory::positions) {
    finish_copies();
    __syncthreads();
    window.start_values(cache, tiles, length - first);
    typename Queries::Scores scores = {};
    mine.score(window, scores);
    finish_copies();
    __syncthreads();
    if (first + Memory::positions < length) {
      tiles += Memory::tile_offset(cache, Memory::positions);
      window.start_keys(cache, tiles, length - first - Memory::positions);
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) mine.weigh(side, lengths[side] - first, shape.scale, scores);
    mine.add_values(window, scores);
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    float* const to = row_of(out, rows[side]) + heads[side] * cache.head_size;
    report(side, mine.store(side, to, exists[side] ? cache.head_size : 0));
  }
}

// The bounds come from ptxas's counts of registers, and not from timings.
COLLECTIVES_KERNEL COLLECTIVES_LAUNCH_BOUNDS(prompt_warps* warp_size, 4)
    attend_float16_prompt_64(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                             Cache cache, AttentionShape shape, std::uint8_t* pending, Output out) {
  attend_prompt<64, Format::float16>(queries, sequences, positions, cache, shape, pending, out);
}
COLLECTIVES_KERNEL COLLECTIVES_LAUNCH_BOUNDS(prompt_warps* warp_size, 3)
    attend_float16_prompt_128(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                              Cache cache, AttentionShape shape, std::uint8_t* pending, Output out) {
  attend_prompt<128, Format::float16>(queries, sequences, positions, cache, shape, pending, out);
}
COLLECTIVES_KERNEL COLLECTIVES_LAUNCH_BOUNDS(prompt_warps* warp_size, 3)
    attend_float32_prompt_64(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                             Cache cache, AttentionShape shape, std::uint8_t* pending, Output out) {
  attend_prompt<64, Format::float32>(queries, sequences, positions, cache, shape, pending, out);
}
COLLECTIVES_KERNEL COLLECTIVES_LAUNCH_BOUNDS(prompt_warps* warp_size, 2)
    attend_float32_prompt_128(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                              Cache cache, AttentionShape shape, std::uint8_t* pending, Output out) {
  attend_prompt<128, Format::float32>(queries, sequences, positions, cache, shape, pending, out);
}

}  // namespace collectives::detail::kernels
