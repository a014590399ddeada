#include "compute/cpu/quantized_panels.h"

#include <bit>
#include <cstring>

#include "base/pages.h"

namespace collectives::detail {
namespace {

using Words = std::array<std::uint32_t, group_quads>;

Words words_of(const WeightGroup& group, int bits) {
  const auto quads = std::bit_cast<Words>(group.codes);
  if (bits == 8) return quads;
  Words words{};
  const auto high_bits = static_cast<std::size_t>(bits - 4);
  for (std::size_t quad = 0; quad < group_quads; ++quad) {
    words[quad / 2] |= (quads[quad] & 0x0F0F0F0F) << quad % 2 * 4;
    words[4 + quad * high_bits / 8] |= (quads[quad] >> 4 & 0x03030303) << quad * high_bits % 8;
  }
  return words;
}

template <class T>
void set_element(std::byte* plane, std::size_t output, T value) {
  std::memcpy(plane + output * sizeof value, &value, sizeof value);
}

void pack_block(compute::Quantization quantization, const std::byte* from, std::size_t output,
                std::byte* to) {
  const BlockFormat& format = block_format(quantization);
  const PanelLayout layout(format);
  for (std::size_t index = 0; index < format.groups; ++index) {
    const WeightGroup group = read_group(quantization, reinterpret_cast<const std::uint8_t*>(from), index);
    set_element(to, output, group.scale);
    if (format.has_minimum()) set_element(to + PanelLayout::half_plane, output, group.minimum);
    std::byte* const factors = to + layout.header_bytes + index * layout.group_bytes;
    if (format.groups > 1) {
      set_element(factors, output, group.scale_factors[0]);
      set_element(factors + panel_width, output,
                  format.has_halves ? group.scale_factors[1] : group.minimum_factor);
    }
    const Words words = words_of(group, format.bits);
    for (std::size_t word = 0; word < static_cast<std::size_t>(format.bits); ++word)
      set_element(factors + layout.factor_bytes + word * PanelLayout::word_plane, output, words[word]);
  }
}

}  // namespace

ActivationStore::ActivationStore(std::size_t most_inputs)
    : inputs(most_inputs),
      groups(allocate_sparse(inputs / group_weights * block_rows * sizeof(ActivationGroup))) {}

std::size_t quantized_panel_bytes(const WeightShape& shape) {
  const BlockFormat& format = block_format(*shape.quantization);
  return shape.inputs / format.weights() * PanelLayout(format).block_bytes;
}

void pack_quantized_rows(const PackedWeights& weights, std::size_t first, std::size_t last,
                         const std::byte* from) {
  const BlockFormat& format = block_format(*weights.quantization);
  const std::size_t row_bytes = weights.row_bytes();
  std::byte* to =
      static_cast<std::byte*>(weights.memory.get()) + first / panel_width * quantized_panel_bytes(weights);
  for (std::size_t at = 0; at < row_bytes; at += format.bytes, to += PanelLayout(format).block_bytes) {
    for (std::size_t row = first; row < last; ++row)
      pack_block(*weights.quantization, from + (row - first) * row_bytes + at, row % panel_width, to);
  }
}

}  // namespace collectives::detail
