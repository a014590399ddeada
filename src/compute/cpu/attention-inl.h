// Attention, as two products with a running softmax between them. Spans start at fixed positions and a query
// takes no step past its own, so it gets the same bits whatever queries share its tile.
// Highway includes this file once per target, hence the toggling guard.
#if defined(COLLECTIVES_COMPUTE_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COLLECTIVES_COMPUTE_ATTENTION_INL_H
#undef COLLECTIVES_COMPUTE_ATTENTION_INL_H
#else
#define COLLECTIVES_COMPUTE_ATTENTION_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "compute/cpu/kernels.h"
#include "compute/cpu/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace collectives::detail::HWY_NAMESPACE {

/// The positions that are scored at a time. A tile's scores then take 8 KiB of the L1 cache.
inline constexpr std::size_t span_positions = 256;

/// One head of one row.
struct QueryHead {
  float* out = nullptr;
  std::size_t positions = 0;
  float largest_score = std::numeric_limits<float>::lowest();
  float total_weight = 0;
};

/// Turns `count` scores into weights relative to the largest score so far, and restates the head's earlier
/// `sums` to match.
inline void weigh_scores(QueryHead& head, float* scores, std::size_t count, float scale, float* sums,
                         std::size_t sum_count) {
  const Floats d;
  for (; count % float_lanes != 0; ++count) scores[count] = -std::numeric_limits<float>::infinity();
  FloatVector largest = hn::Set(d, head.largest_score);
  for (std::size_t at = 0; at < count; at += float_lanes)
    largest = hn::Max(largest, hn::Load(d, scores + at));
  largest = hn::Set(d, hn::GetLane(hn::MaxOfLanes(d, largest)));
  const auto weight_of = [&](FloatVector score) HWY_ATTR {
    return exp_of_negative(d, hn::Mul(hn::Sub(score, largest), hn::Set(d, scale)));
  };

  FloatVector total = hn::Zero(d);
  for (std::size_t at = 0; at < count; at += float_lanes) {
    const FloatVector weight = weight_of(hn::Load(d, scores + at));
    hn::Store(weight, d, scores + at);
    total = hn::Add(total, weight);
  }
  const FloatVector decay = weight_of(hn::Set(d, head.largest_score));
  for (std::size_t at = 0; at < sum_count; at += float_lanes) {
    hn::Store(hn::Mul(hn::Load(d, sums + at), decay), d, sums + at);
  }
  head.total_weight = head.total_weight * hn::GetLane(decay) + hn::GetLane(hn::SumOfLanes(d, total));
  head.largest_score = hn::GetLane(largest);
}

template <class Format>
void attend_tile(const AttentionBlock& block, const float* const* queries, QueryHead* heads,
                 std::size_t count) {
  const std::size_t head_size = block.cache.shape.head_size;
  const std::size_t width = panels_for(head_size) * panel_width;
  const auto* const keys = block.cache.keys<typename Format::Stored>(block.sequence, block.head);
  const auto* const values = block.cache.values<typename Format::Stored>(block.sequence, block.head);
  const float scale = 1 / std::sqrt(static_cast<float>(head_size));
  HWY_ALIGN float scores[tile_rows * span_positions];
  HWY_ALIGN float sums[tile_rows * max_head_size];

  std::size_t shortest = heads[0].positions;
  std::size_t longest = shortest;
  for (std::size_t r = 1; r < count; ++r) {
    shortest = std::min(shortest, heads[r].positions);
    longest = std::max(longest, heads[r].positions);
  }
  for (std::size_t start = 0; start < longest; start += span_positions) {
    const auto in_span = [start](std::size_t positions) {
      return std::clamp(positions, start, start + span_positions) - start;
    };
    // Adds the values of the span's positions `from` to `to` for `rows` heads from `first` on.
    const auto add_values = [&](std::size_t first, std::size_t rows, std::size_t from, std::size_t to)
                                HWY_ATTR {
                                  if (from == to) return;
                                  std::array<const float*, tile_rows> weights{};
                                  for (std::size_t r = 0; r < rows; ++r)
                                    weights[r] = scores + (first + r) * span_positions + from;
                                  multiply_panels<Format>({.left = weights.data(),
                                                           .rows = rows,
                                                           .right = values + (start + from) * panel_width,
                                                           .panel_stride = block.cache.value_panel_elements(),
                                                           .panels = width / panel_width,
                                                           .depth = to - from,
                                                           .sums = sums + first * width,
                                                           .sums_stride = width,
                                                           .from_zero = start + from == 0});
                                };

    multiply_panels<Format>({.left = queries,
                             .rows = count,
                             .right = keys + start * head_size,
                             .panel_stride = panel_width * head_size,
                             .panels = panels_for(in_span(longest)),
                             .depth = head_size,
                             .sums = scores,
                             .sums_stride = span_positions,
                             .from_zero = true});
    for (std::size_t r = 0; r < count; ++r) {
      if (heads[r].positions <= start) continue;
      weigh_scores(heads[r], scores + r * span_positions, in_span(heads[r].positions), scale,
                   sums + r * width, start == 0 ? 0 : width);
    }
    add_values(0, count, 0, in_span(shortest));
    // A weight of zero would not do for the rest: a later position's value may be infinite.
    for (std::size_t r = 0, end = 0; r < count; r = end) {
      while (end < count && heads[end].positions == heads[r].positions) ++end;
      add_values(r, end - r, in_span(shortest), in_span(heads[r].positions));
    }
  }

  for (std::size_t r = 0; r < count; ++r) {
    const float factor = 1 / heads[r].total_weight;
    for_each_vector(head_size, [&](auto d, std::size_t at) HWY_ATTR {
      hn::StoreU(hn::Mul(hn::LoadU(d, sums + r * width + at), hn::Set(d, factor)), d, heads[r].out + at);
    });
  }
}

template <class Format>
void attend_block_of(const AttentionBlock& block) {
  using Stored = typename Format::Stored;
  std::array<const float*, tile_rows> queries{};
  std::array<QueryHead, tile_rows> heads;
  if (block.queries.rows() == 1) {  // nothing has brought this head near, and a product fetches only ahead
    const std::size_t elements =
        std::min(prefetch_bytes / sizeof(Stored),
                 block.positions[0] * std::min(panel_width, block.cache.shape.head_size));
    prefetch_elements(block.cache.keys<Stored>(block.sequence, block.head), elements);
    prefetch_elements(block.cache.values<Stored>(block.sequence, block.head), elements);
  }
  std::size_t count = 0;
  for (std::size_t row = 0; row < block.queries.rows(); ++row) {
    for (std::size_t column = 0; column < block.queries.columns(); column += block.cache.shape.head_size) {
      queries[count] = block.queries.data() + row * block.queries.stride() + column;
      heads[count] = {.out = block.out.data() + row * block.out.stride() + column,
                      .positions = static_cast<std::size_t>(block.positions[row]) + 1};
      if (++count == tile_rows)
        attend_tile<Format>(block, queries.data(), heads.data(), std::exchange(count, 0));
    }
  }
  if (count > 0) attend_tile<Format>(block, queries.data(), heads.data(), count);
}

inline void attend_block(const AttentionBlock& block) {
  (block.cache.shape.type == DataType::float16 ? attend_block_of<Half>
                                               : attend_block_of<Native<float>>)(block);
}

template <class Format>
void remember_as(const PanelCache& cache, const CacheEntry& entry) {
  using Stored = typename Format::Stored;
  const std::size_t size = cache.shape.head_size;
  const auto narrow = [](const float* from, std::size_t count, Stored* to) HWY_ATTR {
    for_each_vector(count, [&](auto d, std::size_t at) HWY_ATTR {
      hn::StoreU(Format::encode(d, hn::LoadU(d, from + at)), hn::Rebind<Stored, decltype(d)>(), to + at);
    });
  };
  Stored key[max_head_size];
  narrow(entry.key, size, key);
  const std::size_t lane = entry.position % panel_width;
  Stored* const column =
      cache.keys<Stored>(entry.sequence, entry.head) + (entry.position - lane) * size + lane;
  for (std::size_t at = 0; at < size; ++at) column[at * panel_width] = key[at];
  Stored* const slot = cache.values<Stored>(entry.sequence, entry.head) + entry.position * panel_width;
  for (std::size_t at = 0; at < size; at += panel_width) {
    narrow(entry.value + at, std::min(panel_width, size - at),
           slot + at / panel_width * cache.value_panel_elements());
  }
}

inline void remember_entry(const PanelCache& cache, const CacheEntry& entry) {
  (cache.shape.type == DataType::float16 ? remember_as<Half> : remember_as<Native<float>>)(cache, entry);
}

}  // namespace collectives::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
