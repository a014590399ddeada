// Making, adding and reading QuantizedBlocks.
// Highway includes this file once per target, hence the toggling guard.
#if defined(COLLECTIVES_REDUCE_QUANTIZED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COLLECTIVES_REDUCE_QUANTIZED_INL_H
#undef COLLECTIVES_REDUCE_QUANTIZED_INL_H
#else
#define COLLECTIVES_REDUCE_QUANTIZED_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "algorithms/reduce/formats-inl.h"
#include "algorithms/reduce/kernel_table.h"

HWY_BEFORE_NAMESPACE();
namespace collectives::detail::HWY_NAMESPACE {

using BlockTag = hn::CappedTag<float, 16>;
using BlockValues = std::array<float, QuantizedBlock::size>;

/// Visits the starts of vectors that cover a block. The last may overlap the one before.
template <class Visit>
HWY_INLINE void cover_block(Visit visit) {
  constexpr std::size_t lanes = hn::MaxLanes(BlockTag());
#pragma GCC unroll 8
  for (std::size_t at = 0; at < QuantizedBlock::size; at += lanes)
    visit(std::min(at, QuantizedBlock::size - lanes));
}

template <class Format>
HWY_INLINE void quantize_block(const typename Format::Stored* values, float scale, QuantizedBlock& block) {
  constexpr BlockTag d;
  constexpr hn::RebindToSigned<BlockTag> di;
  constexpr hn::Rebind<std::int8_t, BlockTag> d8;
  // As integers, magnitudes keep their order, and NaN comes last.
  auto peaks = hn::Zero(di);
  cover_block([&](std::size_t at) HWY_ATTR {
    peaks = hn::Max(peaks, hn::BitCast(di, hn::Abs(Format::load(d, values + at))));
  });
  const float peak = hn::GetLane(hn::BitCast(d, hn::MaxOfLanes(di, peaks)));
  if (peak == 0 || !std::isfinite(peak)) {
    block = {.step = peak == 0 ? 0 : std::numeric_limits<float>::quiet_NaN()};
    return;
  }
  // The reciprocal of a tiny peak would overflow.
  cover_block([&](std::size_t at) HWY_ATTR {
    const auto steps = hn::Mul(hn::Div(Format::load(d, values + at), hn::Set(d, peak)), hn::Set(d, 127));
    hn::StoreU(hn::DemoteTo(d8, hn::NearestInt(steps)), d8, block.steps.data() + at);
  });
  block.step = peak / 127 * scale;
}

HWY_INLINE hn::Vec<BlockTag> values_of(const QuantizedBlock& block, std::size_t at) {
  constexpr BlockTag d;
  const auto steps = hn::LoadU(hn::Rebind<std::int8_t, BlockTag>(), block.steps.data() + at);
  return hn::Mul(hn::ConvertTo(d, hn::PromoteTo(hn::RebindToSigned<BlockTag>(), steps)),
                 hn::Set(d, block.step));
}

template <class Format>
HWY_INLINE void dequantize_block(const QuantizedBlock& block, typename Format::Stored* values) {
  constexpr hn::Rebind<typename Format::Stored, BlockTag> stored;
  cover_block([&](std::size_t at) HWY_ATTR {
    hn::StoreU(Format::encode(BlockTag(), values_of(block, at)), stored, values + at);
  });
}

template <class Format>
void quantize_kernel(const std::byte* in, std::size_t count, float scale, QuantizedBlock* out) {
  using Stored = typename Format::Stored;
  const auto* values = reinterpret_cast<const Stored*>(in);
  for (; count >= QuantizedBlock::size; count -= QuantizedBlock::size, values += QuantizedBlock::size)
    quantize_block<Format>(values, scale, *out++);
  if (count == 0) return;
  std::array<Stored, QuantizedBlock::size> padded{};
  std::copy_n(values, count, padded.data());
  quantize_block<Format>(padded.data(), scale, *out);
}

template <class Format>
void dequantize_kernel(const QuantizedBlock* in, std::size_t count, std::byte* out) {
  using Stored = typename Format::Stored;
  auto* values = reinterpret_cast<Stored*>(out);
  for (; count >= QuantizedBlock::size; count -= QuantizedBlock::size, values += QuantizedBlock::size)
    dequantize_block<Format>(*in++, values);
  if (count == 0) return;
  std::array<Stored, QuantizedBlock::size> padded{};
  dequantize_block<Format>(*in, padded.data());
  std::copy_n(padded.data(), count, values);
}

inline void block_sum_kernel(double /*divisor*/, Inputs inputs, std::size_t bytes, std::byte* out,
                             SideCopy /*refill*/) {
  for (std::size_t offset = 0; offset < bytes; offset += sizeof(QuantizedBlock)) {
    BlockValues sums;
    cover_block([&](std::size_t at) HWY_ATTR {
      auto sum = hn::Zero(BlockTag());
      for (const std::byte* input : inputs)
        sum = hn::Add(sum, values_of(*reinterpret_cast<const QuantizedBlock*>(input + offset), at));
      hn::StoreU(sum, BlockTag(), sums.data() + at);
    });
    quantize_block<Native<float>>(sums.data(), 1, *reinterpret_cast<QuantizedBlock*>(out + offset));
  }
}

}  // namespace collectives::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
