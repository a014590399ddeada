#include "compute/cuda/packing.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace collectives::detail {
namespace {

/// Adds `width` bits of each code, from bit `shift` on, to words whose bytes each take one code of a quad.
void pack_bits(const WeightGroup& group, int shift, int width, std::uint8_t* to) {
  const auto quads = std::bit_cast<std::array<std::uint32_t, group_weights / 4>>(group.codes);
  const std::uint32_t mask = 0x01010101U * ((1U << width) - 1);
  std::array<std::uint32_t, 4> words{};
  for (std::size_t quad = 0; quad < quads.size(); ++quad)
    words[quad * width / 8] |= (quads[quad] >> shift & mask) << quad * width % 8;
  std::memcpy(to, words.data(), width * sizeof(std::uint32_t));
}

/// No finite weight of the group has a larger magnitude.
float bound_of(const WeightGroup& group, const BlockFormat& format) {
  const auto size = [](std::uint16_t bits, int factor) {
    return std::abs(static_cast<float>(std::bit_cast<Float16>(bits)) * static_cast<float>(factor));
  };
  const int factor = std::max(std::abs(group.scale_factors[0]), std::abs(group.scale_factors[1]));
  const float bound = size(group.scale, factor << format.bits) + size(group.minimum, group.minimum_factor);
  return std::isfinite(bound) ? bound : 0;
}

}  // namespace

kernels::PackedTable packed_layout(compute::Quantization format, std::size_t inputs) {
  const BlockFormat& blocks = block_format(format);
  const auto groups = static_cast<int>(inputs / group_weights);
  kernels::PackedTable layout{};
  layout.high_bits = blocks.bits - 4;
  layout.zero = blocks.zero;
  layout.has_factors = blocks.groups > 1;
  layout.high_at = 16 * groups;
  layout.scales_at = 4 * blocks.bits * groups;
  layout.factors_at =
      layout.scales_at + (blocks.has_minimum() ? 4 : 2) * static_cast<int>(inputs / blocks.weights());
  layout.exponent_at = layout.factors_at + (layout.has_factors ? 2 * groups : 0);
  layout.stride = layout.exponent_at / 4 * 4 + 4;
  return layout;
}

void pack_row(compute::Quantization format, std::size_t inputs, const std::uint8_t* blocks,
              std::uint8_t* row) {
  const BlockFormat& source = block_format(format);
  const kernels::PackedTable layout = packed_layout(format, inputs);
  const std::size_t scale_bytes = source.has_minimum() ? 4 : 2;
  float bound = 1;
  for (std::size_t index = 0; index < inputs / group_weights; ++index) {
    const std::size_t block = index / source.groups;
    const WeightGroup group = read_group(format, blocks + block * source.bytes, index % source.groups);
    pack_bits(group, 0, 4, row + 16 * index);
    pack_bits(group, 4, layout.high_bits, row + layout.high_at + 4 * index * layout.high_bits);
    const std::array scales{group.scale, group.minimum};
    std::memcpy(row + layout.scales_at + block * scale_bytes, scales.data(), scale_bytes);
    const std::array factors{group.scale_factors[0],
                             source.has_minimum() ? group.minimum_factor : group.scale_factors[1]};
    if (layout.has_factors) std::memcpy(row + layout.factors_at + 2 * index, factors.data(), 2);
    bound = std::max(bound, bound_of(group, source));
  }
  row[layout.exponent_at] = static_cast<std::uint8_t>(std::max(std::ilogb(bound) - 14, 0));
}

}  // namespace collectives::detail
