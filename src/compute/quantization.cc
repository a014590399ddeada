#include <collectives/quantization.h>

#include <bit>
#include <cstring>

#include "base/errors.h"
#include "compute/block_formats.h"
#include "compute/checks.h"

namespace collectives::detail {
namespace {

using compute::Quantization;

constexpr std::size_t half_group = group_weights / 2;

template <class T>
T unaligned(const std::uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

/// Adds `width` bits of each of `count` bytes, from bit `shift` on, to as many codes at bit `place`.
template <std::size_t count>
void add_bits(std::uint8_t* codes, const std::uint8_t* from, std::size_t shift, int width, int place) {
  const auto mask = 0x0101010101010101U * ((1U << width) - 1);
  for (std::size_t at = 0; at < count; at += sizeof mask) {
    const std::uint64_t bits = (unaligned<std::uint64_t>(from + at) >> shift & mask) << place;
    const std::uint64_t sum = unaligned<std::uint64_t>(codes + at) | bits;
    std::memcpy(codes + at, &sum, sizeof sum);
  }
}

/// Scale, any minimum, any 32 fifth bits, and 16 bytes that each hold codes i and i + 16.
WeightGroup read_small_block(const BlockFormat& format, const std::uint8_t* block) {
  WeightGroup group{.scale = unaligned<std::uint16_t>(block)};
  if (format.has_minimum()) group.minimum = unaligned<std::uint16_t>(block + 2);
  const std::uint8_t* const nibbles = block + format.bytes - half_group;
  add_bits<half_group>(group.codes.data(), nibbles, 0, 4, 0);
  add_bits<half_group>(group.codes.data() + half_group, nibbles, 4, 4, 0);
  if (format.bits == 5) {
    const auto fifths = unaligned<std::uint32_t>(nibbles - 4);
    for (std::size_t at = 0; at < group_weights; ++at) group.codes[at] |= (fifths >> at & 1) << 4;
  }
  return group;
}

/// Scale, and 32 signed bytes.
WeightGroup read_q8_0(const std::uint8_t* block) {
  WeightGroup group{.scale = unaligned<std::uint16_t>(block)};
  for (std::size_t at = 0; at < group_weights; ++at) group.codes[at] = block[2 + at] ^ 0x80;
  return group;
}

/// Scale, negated minimum, 12 bytes of 6-bit factors, any 32 bytes of fifth bits, and 128 bytes in which
/// two groups share each run of 32.
WeightGroup read_q4_k_or_q5_k(const BlockFormat& format, const std::uint8_t* block, std::size_t index) {
  const std::uint8_t* const factors = block + 4;
  const auto factor = [&](std::size_t which) {
    const int own = factors[4 * which + index % 4];
    return index < 4 ? own & 63 : (factors[4 + index] >> 4 * which & 15) | (own >> 6) << 4;
  };
  const auto scale_factor = static_cast<std::int8_t>(factor(0));
  WeightGroup group{.scale = unaligned<std::uint16_t>(block),
                    .minimum = unaligned<std::uint16_t>(block + 2),
                    .scale_factors = {scale_factor, scale_factor},
                    .minimum_factor = static_cast<std::int8_t>(-factor(1))};
  add_bits<group_weights>(group.codes.data(), block + format.bytes - 128 + index / 2 * 32, index % 2 * 4, 4,
                          0);
  if (format.bits == 5) add_bits<group_weights>(group.codes.data(), block + 16, index, 1, 4);
  return group;
}

/// 128 bytes of low nibbles, 64 of high pairs of bits, 16 signed factors, and the scale. Each half of the
/// block has its own half of each.
WeightGroup read_q6_k(const std::uint8_t* block, std::size_t index) {
  WeightGroup group{.scale = unaligned<std::uint16_t>(block + 208),
                    .scale_factors = unaligned<std::array<std::int8_t, 2>>(block + 192 + 2 * index)};
  const std::size_t half = index / 4;
  add_bits<group_weights>(group.codes.data(), block + half * 64 + index % 2 * 32, index % 4 / 2 * 4, 4, 0);
  add_bits<group_weights>(group.codes.data(), block + 128 + half * 32, index % 4 * 2, 2, 4);
  return group;
}

const BlockFormat& checked_format(Quantization format) {
  if (static_cast<std::size_t>(format) >= block_formats.size())
    throw_invalid("{} is no Quantization", static_cast<int>(format));
  return block_format(format);
}

float from_half(std::uint16_t bits) { return static_cast<float>(std::bit_cast<Float16>(bits)); }

}  // namespace

WeightGroup read_group(Quantization format, const std::uint8_t* block, std::size_t index) noexcept {
  if (format == Quantization::q8_0) return read_q8_0(block);
  if (format == Quantization::q6_k) return read_q6_k(block, index);
  const BlockFormat& layout = block_format(format);
  return layout.groups == 1 ? read_small_block(layout, block) : read_q4_k_or_q5_k(layout, block, index);
}

}  // namespace collectives::detail

namespace collectives::compute {

BlockSize block_size(Quantization format) {
  const detail::BlockFormat& layout = detail::checked_format(format);
  return {layout.weights(), layout.bytes};
}

std::string_view to_string(Quantization format) { return detail::checked_format(format).name; }

void dequantize(Quantization format, ConstBuffer blocks, std::span<float> weights) {
  const detail::BlockFormat& layout = detail::checked_format(format);
  if (weights.size() % layout.weights() != 0) {
    detail::throw_invalid("dequantize: `weights` has {} elements, but a block of {} has {}", weights.size(),
                          layout.name, layout.weights());
  }
  const detail::ArgumentChecks check("dequantize", Device::cpu());
  check.vector("blocks", blocks, DataType::uint8, weights.size() / layout.weights() * layout.bytes,
               "byte of the weights' blocks");
  check.apart("weights", ConstBuffer(weights), "blocks", blocks);
  for (std::size_t index = 0; index < weights.size() / detail::group_weights; ++index) {
    const auto* block =
        static_cast<const std::uint8_t*>(blocks.data()) + index / layout.groups * layout.bytes;
    const detail::WeightGroup group = detail::read_group(format, block, index % layout.groups);
    const float scale = detail::from_half(group.scale);
    const float minimum = detail::from_half(group.minimum) * static_cast<float>(group.minimum_factor);
    for (std::size_t at = 0; at < detail::group_weights; ++at) {
      const float step = scale * static_cast<float>(group.scale_factors[at / detail::half_group]);
      const float weight = step * static_cast<float>(group.codes[at] - layout.zero);
      weights[index * detail::group_weights + at] = layout.has_minimum() ? weight + minimum : weight;
    }
  }
}

}  // namespace collectives::compute
