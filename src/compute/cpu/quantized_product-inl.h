// Products with quantised weights. Each group's integer sum is exact, and joins its output's sum in the order
// of the inputs, so the bits are the same in every shape of tile. Highway includes this file once per target,
// hence the toggling guard.
#if defined(COLLECTIVES_COMPUTE_QUANTIZED_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COLLECTIVES_COMPUTE_QUANTIZED_PRODUCT_INL_H
#undef COLLECTIVES_COMPUTE_QUANTIZED_PRODUCT_INL_H
#else
#define COLLECTIVES_COMPUTE_QUANTIZED_PRODUCT_INL_H
#endif

#include <hwy/highway.h>

#include <bit>
#include <utility>

#include "compute/cpu/dot-inl.h"
#include "compute/cpu/product-inl.h"
#include "compute/cpu/quantized_panels.h"

HWY_BEFORE_NAMESPACE();
namespace collectives::detail::HWY_NAMESPACE {

inline void round_group(const float* in, const BlockFormat& format, ActivationGroup& out) {
  const Floats d;
  const Integers di;
  // As integers, so that a NaN is the largest.
  IntegerVector magnitudes = hn::Zero(di);
  for (std::size_t at = 0; at < group_weights; at += float_lanes)
    magnitudes = hn::Max(magnitudes, hn::BitCast(di, hn::Abs(hn::LoadU(d, in + at))));
  const auto largest = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(di, magnitudes)));
  const float scale = largest / 127;
  if (!std::isnormal(scale)) {  // the products are then zeros, or NaNs if the scale is not finite
    out = {.quads = {}, .scale = scale, .sum = 0, .corrections = {}};
    return;
  }

  const hn::Rebind<std::int8_t, Integers> bytes;
  const FloatVector inverse = hn::Set(d, 127 / largest);
  IntegerVector halves[2] = {hn::Zero(di), hn::Zero(di)};
  for (std::size_t at = 0; at < group_weights; at += float_lanes) {
    const IntegerVector codes = hn::NearestInt(hn::Mul(hn::LoadU(d, in + at), inverse));
    hn::StoreU(hn::DemoteTo(bytes, codes), bytes, reinterpret_cast<std::int8_t*>(out.quads.data()) + at);
    halves[2 * at / group_weights] = hn::Add(halves[2 * at / group_weights], codes);
  }
  const std::int32_t sum = hn::GetLane(hn::SumOfLanes(di, hn::Add(halves[0], halves[1])));
  const std::int32_t second = format.has_halves ? hn::GetLane(hn::SumOfLanes(di, halves[1])) : 0;
  out.scale = scale;
  out.sum = scale * static_cast<float>(sum);
  out.corrections = {-format.zero * (sum - second), -format.zero * second};
}

inline void round_activations(compute::ConstMatrix in, const BlockFormat& format, ActivationGroup* out) {
  for (std::size_t row = 0; row < in.rows(); ++row) {
    for (std::size_t group = 0; group < in.columns() / group_weights; ++group)
      round_group(in.data() + row * in.stride() + group * group_weights, format,
                  out[group * in.rows() + row]);
  }
}

/// A group of a panel as it is kept. `output` is that of a vector's first lane.
template <compute::Quantization quantization>
struct PackedGroup {
  static constexpr BlockFormat format = block_format(quantization);
  static constexpr PanelLayout layout{format};
  /// With its part of the block's header, rounded up.
  static constexpr std::size_t bytes = (layout.block_bytes + format.groups - 1) / format.groups;
  static constexpr bool has_minimum = format.has_minimum();
  static constexpr bool has_halves = format.has_halves;

  HWY_INLINE PackedGroup(const void* panel, std::size_t index)
      : block(static_cast<const std::uint8_t*>(panel) + index / format.groups * layout.block_bytes),
        factors(block + layout.header_bytes + index % format.groups * layout.group_bytes) {}

  HWY_INLINE IntegerVector codes(std::size_t quad, std::size_t output) const {
    if constexpr (format.bits == 8) return word(quad, output);
    const IntegerVector low = hn::And(shifted(word(quad / 2, output), quad % 2 * 4, 0), in_each_byte(0x0F));
    if constexpr (format.bits == 4) return low;
    const std::size_t bit = quad * (format.bits - 4);
    return hn::OrAnd(low, shifted(word(4 + bit / 8, output), bit % 8, 4),
                     in_each_byte(format.bits == 5 ? 0x10 : 0x30));
  }
  HWY_INLINE FloatVector scale(std::size_t half, std::size_t output) const { return number(0, half, output); }
  HWY_INLINE FloatVector minimum(std::size_t output) const { return number(1, 1, output); }

  const std::uint8_t* block;
  const std::uint8_t* factors;

 private:
  static HWY_INLINE IntegerVector shifted(IntegerVector bits, std::size_t from, std::size_t to) {
    if (from == to) return bits;
    return from > to ? hn::ShiftRightSame(bits, static_cast<int>(from - to))
                     : hn::ShiftLeftSame(bits, static_cast<int>(to - from));
  }
  HWY_INLINE IntegerVector word(std::size_t index, std::size_t output) const {
    const auto* words = reinterpret_cast<const std::int32_t*>(factors + layout.factor_bytes);
    return hn::Load(Integers(), words + index * panel_width + output);
  }
  HWY_INLINE FloatVector number(std::size_t field, std::size_t factor, std::size_t output) const {
    const FloatVector shared =
        Half::load(Floats(), reinterpret_cast<const Half::Stored*>(block) + field * panel_width + output);
    if constexpr (format.groups == 1) return shared;
    const auto own = hn::LoadU(hn::Rebind<std::int8_t, Integers>(),
                               reinterpret_cast<const std::int8_t*>(factors) + factor * panel_width + output);
    return hn::Mul(shared, hn::ConvertTo(Floats(), hn::PromoteTo(Integers(), own)));
  }
};

struct alignas(64) GroupPlanes {
  std::int32_t codes[group_quads][panel_width];
  /// The scale, and then the minimum or the second half's scale.
  float numbers[2][panel_width];
};

/// The same with a byte for each code, which many rows can use without unpacking it again.
template <bool HasMinimum, bool HasHalves>
struct UnpackedGroup {
  static constexpr bool has_minimum = HasMinimum;
  static constexpr bool has_halves = HasHalves;

  HWY_INLINE UnpackedGroup(const void* panel, std::size_t index)
      : planes(static_cast<const GroupPlanes*>(panel)[index]) {}

  HWY_INLINE IntegerVector codes(std::size_t quad, std::size_t output) const {
    return hn::Load(Integers(), planes.codes[quad] + output);
  }
  HWY_INLINE FloatVector scale(std::size_t half, std::size_t output) const {
    return hn::Load(Floats(), planes.numbers[half] + output);
  }
  HWY_INLINE FloatVector minimum(std::size_t output) const { return scale(1, output); }

  const GroupPlanes& planes;
};

template <class Group>
HWY_NOINLINE void unpack_groups(const void* panel, std::size_t first, std::size_t count, GroupPlanes* to) {
  for (std::size_t index = 0; index < count; ++index) {
    const Group group(panel, first + index);
    for (std::size_t output = 0; output < panel_width; output += float_lanes) {
#pragma GCC unroll 8
      for (std::size_t quad = 0; quad < group_quads; ++quad)
        hn::Store(group.codes(quad, output), Integers(), to[index].codes[quad] + output);
      hn::Store(group.scale(0, output), Floats(), to[index].numbers[0] + output);
      if (Group::has_minimum) hn::Store(group.minimum(output), Floats(), to[index].numbers[1] + output);
      if (Group::has_halves) hn::Store(group.scale(1, output), Floats(), to[index].numbers[1] + output);
    }
  }
}

/// Into the L2 cache, which on Zen 4 was about 5% faster than into the L1.
HWY_INLINE void prefetch_from(const void* start, std::size_t offset, std::size_t bytes) {
  const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(start) + offset;
#pragma GCC unroll 20
  for (std::size_t at = 0; at < bytes; at += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + at), 0, 2);
}

/// sums[row][output] += left[group][row] x the panel's group, for each group below `groups`.
struct GroupProduct {
  const ActivationGroup* left;
  std::size_t left_stride;
  const void* panel;
  std::size_t groups;
  float* sums;
};

/// Adds one group to a tile of `Rows` by `Vectors` sums.
template <class Dot, std::size_t Rows, std::size_t Vectors, class Group>
HWY_INLINE void add_group(const ActivationGroup* left, const Group& group, std::size_t first_output,
                          FloatVector* sums) {
  constexpr std::size_t parts = Group::has_halves ? 2 : 1;
  const Floats d;
  const auto output_of = [first_output](std::size_t at) { return first_output + at % Vectors * float_lanes; };
  FloatVector products[Rows * Vectors];
#pragma GCC unroll 2
  for (std::size_t part = 0; part < parts; ++part) {
    IntegerVector dots[Rows * Vectors];
#pragma GCC unroll 16
    for (std::size_t at = 0; at < Rows * Vectors; ++at)
      dots[at] =
          hn::Set(Integers(), Dot::centers || Group::has_minimum ? 0 : left[at / Vectors].corrections[part]);
#pragma GCC unroll 8
    for (std::size_t step = 0; step < group_quads / parts; step += Dot::run) {
      const std::size_t quad = part * group_quads / parts + step;
      IntegerVector codes[Vectors * Dot::run];
#pragma GCC unroll 16
      for (std::size_t at = 0; at < Vectors * Dot::run; ++at)
        codes[at] = group.codes(quad + at % Dot::run, output_of(at / Dot::run));
#pragma GCC unroll 8
      for (std::size_t row = 0; row < Rows; ++row) {
        IntegerVector quads[Dot::run];
#pragma GCC unroll 4
        for (std::size_t at = 0; at < Dot::run; ++at)
          quads[at] = hn::Set(Integers(), left[row].quads[quad + at]);
#pragma GCC unroll 4
        for (std::size_t at = 0; at < Vectors; ++at)
          dots[row * Vectors + at] = Dot::add(dots[row * Vectors + at], codes + at * Dot::run, quads);
      }
    }
#pragma GCC unroll 16
    for (std::size_t at = 0; at < Rows * Vectors; ++at) {
      const FloatVector dot = hn::ConvertTo(d, dots[at]);
      const FloatVector scale = group.scale(part, output_of(at));
      products[at] = part == 0 ? hn::Mul(dot, scale) : hn::MulAdd(dot, scale, products[at]);
    }
  }
#pragma GCC unroll 16
  for (std::size_t at = 0; at < Rows * Vectors; ++at) {
    const ActivationGroup& row = left[at / Vectors];
    sums[at] = hn::MulAdd(products[at], hn::Set(d, row.scale), sums[at]);
    if (Group::has_minimum)
      sums[at] = hn::MulAdd(group.minimum(output_of(at)), hn::Set(d, row.sum), sums[at]);
  }
}

/// One row waits for memory, so it goes through the panel only once.
template <class Dot, class Group>
HWY_NOINLINE void multiply_row(const GroupProduct& product) {
  constexpr std::size_t vectors = std::min<std::size_t>(panel_width / float_lanes, 2);
  for (std::size_t index = 0; index < product.groups; ++index) {
    const Group group(product.panel, index);
    prefetch_from(product.panel, index * Group::bytes + prefetch_bytes / 2, Group::bytes);
#pragma GCC unroll 1
    for (std::size_t output = 0; output < panel_width; output += vectors * float_lanes) {
      FloatVector sums[vectors];
      for (std::size_t at = 0; at < vectors; ++at)
        sums[at] = hn::Load(Floats(), product.sums + output + at * float_lanes);
      add_group<Dot, 1, vectors>(product.left + index * product.left_stride, group, output, sums);
      for (std::size_t at = 0; at < vectors; ++at)
        hn::Store(sums[at], Floats(), product.sums + output + at * float_lanes);
    }
  }
}

inline constexpr std::size_t quantized_tile_rows = 4;
inline constexpr std::size_t quantized_tile_vectors = float_lanes == 16 || HWY_ARCH_ARM_A64 ? 2 : 1;

/// While it computes, it fetches `packed_bytes` for each group from beyond `packed`.
template <class Dot, class Group>
HWY_NOINLINE void multiply_rows(const GroupProduct& product, const void* packed, std::size_t packed_bytes) {
  constexpr std::size_t vectors = quantized_tile_vectors;
  constexpr std::size_t count = quantized_tile_rows * vectors;
  for (std::size_t output = 0; output < panel_width; output += vectors * float_lanes) {
    const auto place = [&](std::size_t at) {
      return product.sums + at / vectors * sums_stride + output + at % vectors * float_lanes;
    };
    FloatVector sums[count];
#pragma GCC unroll 16
    for (std::size_t at = 0; at < count; ++at) sums[at] = hn::Load(Floats(), place(at));
    for (std::size_t index = 0; index < product.groups; ++index) {
      if (output == 0 && packed_bytes > 0)
        prefetch_from(packed, index * packed_bytes + prefetch_bytes, packed_bytes);
      add_group<Dot, quantized_tile_rows, vectors>(product.left + index * product.left_stride,
                                                   Group(product.panel, index), output, sums);
    }
#pragma GCC unroll 16
    for (std::size_t at = 0; at < count; ++at) hn::Store(sums[at], Floats(), place(at));
  }
}

template <compute::Quantization quantization, bool has_instruction>
void multiply_quantized_panel(const GroupProduct& whole) {
  using Packed = PackedGroup<quantization>;
  using Unpacked = UnpackedGroup<Packed::has_minimum, Packed::has_halves>;
  using FormatDot = Dot<Packed::format.bits, has_instruction>;
  constexpr std::size_t stretch = 8;  // groups, which take 10 KiB of the L1 cache
  const std::size_t rows = whole.left_stride;
  const std::size_t tiled_rows = rows / quantized_tile_rows * quantized_tile_rows;

  GroupPlanes planes[stretch];
  for (std::size_t first = 0; tiled_rows > 0 && first < whole.groups; first += stretch) {
    const std::size_t count = std::min(stretch, whole.groups - first);
    unpack_groups<Packed>(whole.panel, first, count, planes);
    for (std::size_t row = 0; row < tiled_rows; row += quantized_tile_rows) {
      multiply_rows<FormatDot, Unpacked>(
          {whole.left + first * rows + row, rows, planes, count, whole.sums + row * sums_stride},
          Packed(whole.panel, first).block, row == 0 ? Packed::bytes : 0);
    }
  }
  for (std::size_t row = tiled_rows; row < rows; ++row) {
    multiply_row<FormatDot, Packed>(
        {whole.left + row, rows, whole.panel, whole.groups, whole.sums + row * sums_stride});
  }
}

template <bool has_instruction, std::size_t... formats>
constexpr auto quantized_panel_kernels(std::index_sequence<formats...> /*all*/) {
  return std::array{
      multiply_quantized_panel<static_cast<compute::Quantization>(formats), has_instruction>...};
}

template <bool has_instruction>
void multiply_quantized_block(const ProductBlock& block, const ActivationGroup* activations) {
  static constexpr auto kernels =
      quantized_panel_kernels<has_instruction>(std::make_index_sequence<block_formats.size()>());
  const PackedWeights& weights = block.weights;
  const std::size_t panel_bytes = quantized_panel_bytes(weights);
  HWY_ALIGN float sums[block_rows * sums_stride];
  std::fill_n(sums, block.in.rows() * sums_stride, 0.F);
  for (std::size_t panel = 0; panel < block.panels; ++panel) {
    kernels[static_cast<std::size_t>(*weights.quantization)](
        {.left = activations,
         .left_stride = block.in.rows(),
         .panel =
             static_cast<const std::byte*>(weights.memory.get()) + (block.first_panel + panel) * panel_bytes,
         .groups = weights.inputs / group_weights,
         .sums = sums + panel * panel_width});
  }
  store_sums(block, sums);
}

}  // namespace collectives::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
