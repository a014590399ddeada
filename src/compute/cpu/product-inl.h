// Matrix products. Each sum is one chain of multiply-adds in the order of the inputs, in a lane of its own,
// so its bits are the same in every shape of tile. Highway includes this file once per target, hence the
// toggling guard.
#if defined(COLLECTIVES_COMPUTE_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COLLECTIVES_COMPUTE_PRODUCT_INL_H
#undef COLLECTIVES_COMPUTE_PRODUCT_INL_H
#else
#define COLLECTIVES_COMPUTE_PRODUCT_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>

#include "algorithms/reduce/formats-inl.h"
#include "compute/cpu/kernels.h"
#include "compute/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace collectives::detail::HWY_NAMESPACE {

/// A strip is two vectors of a panel's columns, half a panel apart.
inline constexpr std::size_t half_panel = panel_width / 2;
inline constexpr std::size_t strips_per_panel = half_panel / float_lanes;

/// As many as keep their sums in registers: 32 of those with AVX-512 and on aarch64, else 16. On Zen 5, 12
/// rows were no faster than 8.
inline constexpr std::size_t tile_rows = float_lanes == 16 || HWY_ARCH_ARM_A64 ? 8 : 6;

/// On Zen 5, decoding took 1.1 to 1.25 times as long without prefetching. With it, one stream of weights was
/// faster than two or four, and 8 KiB ahead was as fast as 4 KiB or faster.
inline constexpr std::size_t prefetch_bytes = 8192;

template <class T>
HWY_INLINE void prefetch_elements(const T* from, std::size_t count) {
  for (std::size_t at = 0; at < count; at += 64 / sizeof(T)) __builtin_prefetch(from + at, 0, 2);
}

template <class Format>
HWY_INLINE void load_strip(const typename Format::Stored* from, FloatVector& low, FloatVector& high) {
  if constexpr (std::is_same_v<Format, Brain>) {
    const hn::RebindToUnsigned<Floats> words;
    const auto pairs = hn::LoadU(words, reinterpret_cast<const std::uint32_t*>(from));
    low = hn::BitCast(Floats(), hn::ShiftLeft<16>(pairs));
    high = hn::BitCast(Floats(), hn::And(pairs, hn::Set(words, 0xFFFF0000)));
  } else {
    low = Format::load(Floats(), from);
    high = Format::load(Floats(), from + half_panel);
  }
}

/// sums[row][column] += left[row][step] * right[step][column], for each step below `depth`.
struct PanelProduct {
  const float* const* left;
  std::size_t rows;  // at most tile_rows
  const void* right;
  std::size_t panel_stride;  // in elements
  std::size_t panels;
  std::size_t depth;  // at least 1
  float* sums;
  std::size_t sums_stride;
  bool from_zero;
};

/// A tile is `Rows` by `Strips` of sums in registers. If the product has fewer rows, it does the last again.
template <class Format, std::size_t Rows, std::size_t Strips>
HWY_NOINLINE void multiply_tiles(const PanelProduct& product) {
  using Stored = typename Format::Stored;
  constexpr std::size_t slots_per_lane = std::is_same_v<Format, Brain> ? 2 : 1;
  const Floats d;
  const std::size_t depth = product.depth;
  const bool from_zero = product.from_zero;
  const float* left[Rows];
  float* sums[Rows];
#pragma GCC unroll 8
  for (std::size_t r = 0; r < Rows; ++r) {
    const std::size_t row = std::min(r, product.rows - 1);
    left[r] = product.left[row];
    sums[r] = product.sums + row * product.sums_stride;
  }

  for (std::size_t strip = 0; strip < product.panels * strips_per_panel; strip += Strips) {
    const std::size_t panel = strip / strips_per_panel;
    const std::size_t lane = strip % strips_per_panel * float_lanes;
    const std::size_t column = panel * panel_width + lane;
    const Stored* right =
        static_cast<const Stored*>(product.right) + panel * product.panel_stride + lane * slots_per_lane;
    FloatVector low[Rows * Strips];
    FloatVector high[Rows * Strips];
#pragma GCC unroll 8
    for (std::size_t at = 0; at < Rows * Strips; ++at) {
      const float* from = sums[at / Strips] + column + at % Strips * float_lanes;
      low[at] = from_zero ? hn::Zero(d) : hn::Load(d, from);
      high[at] = from_zero ? hn::Zero(d) : hn::Load(d, from + half_panel);
    }

    std::size_t step = 0;
    do {
      const Stored* const from = right + step * panel_width;
      const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(from) + prefetch_bytes;
      __builtin_prefetch(reinterpret_cast<const void*>(ahead));
      if constexpr (sizeof(Stored) == 4) __builtin_prefetch(reinterpret_cast<const void*>(ahead + 64));
#pragma GCC unroll 4
      for (std::size_t s = 0; s < Strips; ++s) {
        FloatVector right_low;
        FloatVector right_high;
        load_strip<Format>(from + s * float_lanes * slots_per_lane, right_low, right_high);
#pragma GCC unroll 8
        for (std::size_t r = 0; r < Rows; ++r) {
          const FloatVector factor = hn::Set(d, left[r][step]);
          low[r * Strips + s] = hn::MulAdd(factor, right_low, low[r * Strips + s]);
          high[r * Strips + s] = hn::MulAdd(factor, right_high, high[r * Strips + s]);
        }
      }
    } while (++step < depth);

#pragma GCC unroll 8
    for (std::size_t at = 0; at < Rows * Strips; ++at) {
      float* to = sums[at / Strips] + column + at % Strips * float_lanes;
      hn::Store(low[at], d, to);
      hn::Store(high[at], d, to + half_panel);
    }
  }
}

/// Few rows wait for memory, so they take as much of each cache line in one pass as registers allow.
template <class Format>
HWY_INLINE void multiply_panels(const PanelProduct& product) {
  if (product.rows == 1)
    return multiply_tiles<Format, 1, std::min<std::size_t>(strips_per_panel, 4)>(product);
  if (product.rows == 2)
    return multiply_tiles<Format, 2, std::min<std::size_t>(strips_per_panel, 2)>(product);
  if (product.rows <= 4) return multiply_tiles<Format, 4, 1>(product);
  multiply_tiles<Format, tile_rows, 1>(product);
}

/// Between the rows of a block's sums.
inline constexpr std::size_t sums_stride = block_panels * panel_width;

inline void store_sums(const ProductBlock& block, const float* sums) {
  const std::size_t first = block.first_column();
  for (std::size_t row = 0; row < block.out.rows(); ++row) {
    float* const out = block.out.data() + row * block.out.stride() + first;
    for_each_vector(block.columns(), [&](auto d, std::size_t at) HWY_ATTR {
      auto sum = hn::LoadU(d, sums + row * sums_stride + at);
      if (block.bias != nullptr) sum = hn::Add(sum, hn::LoadU(d, block.bias + first + at));
      if (block.accumulate) sum = hn::Add(sum, hn::LoadU(d, out + at));
      hn::StoreU(sum, d, out + at);
    });
  }
}

inline void multiply_block(const ProductBlock& block) {
  constexpr std::size_t depth_block = 1024;
  const PackedWeights& weights = block.weights;
  const std::size_t rows = block.in.rows();
  const std::size_t panel_stride = weights.inputs * panel_width;
  HWY_ALIGN float sums[block_rows * sums_stride];
  std::array<const float*, tile_rows> left{};

  // Tiles share a stretch of the panels while it is in the cache. 256 inputs at a time were 4% slower.
  const std::size_t most_depth = rows <= tile_rows ? weights.inputs : depth_block;
  for (std::size_t step = 0; step < weights.inputs; step += most_depth) {
    const std::size_t offset = block.first_panel * panel_stride + step * panel_width;
    for (std::size_t row = 0; row < rows; row += tile_rows) {
      const PanelProduct product{
          .left = left.data(),
          .rows = std::min(tile_rows, rows - row),
          .right = static_cast<const std::byte*>(weights.memory.get()) + offset * size_of(weights.type),
          .panel_stride = panel_stride,
          .panels = block.panels,
          .depth = std::min(most_depth, weights.inputs - step),
          .sums = sums + row * sums_stride,
          .sums_stride = sums_stride,
          .from_zero = step == 0};
      for (std::size_t r = 0; r < product.rows; ++r) {
        left[r] = block.in.data() + (row + r) * block.in.stride() + step;
        prefetch_elements(block.out.data() + (row + r) * block.out.stride() + block.first_column(),
                          block.columns());
      }
      if (weights.type == DataType::bfloat16) {
        multiply_panels<Brain>(product);
      } else if (weights.type == DataType::float16) {
        multiply_panels<Half>(product);
      } else {
        multiply_panels<Native<float>>(product);
      }
    }
  }

  store_sums(block, sums);
}

}  // namespace collectives::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
