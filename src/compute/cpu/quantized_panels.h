// How a CPU keeps quantised weights, and the activations that it multiplies them with.
#pragma once

#include <mutex>

#include "compute/block_formats.h"
#include "compute/cpu/kernels.h"

namespace collectives::detail {

/// A quad is four codes in a word, which is what a lane of a dot-product instruction takes.
inline constexpr std::size_t group_quads = group_weights / 4;

/// A panel holds its outputs' first blocks together, then their second ones, and so on. Each field is a
/// plane, with an element for each output.
///
///     block: float16 scale, any float16 minimum, groups
///     group: if the block has several, two int8 factors; then a word for each bit of a code
///
/// The second factor is the minimum's, or else the scale's in the second half. Words of 8-bit codes are
/// quads. Otherwise word i has the low nibbles of quads 2i and 2i + 1, and the words after those have the
/// higher bits, in the byte that they belong to, from the first quad up.
struct PanelLayout {
  static constexpr std::size_t word_plane = panel_width * sizeof(std::uint32_t);
  static constexpr std::size_t half_plane = panel_width * sizeof(std::uint16_t);

  constexpr explicit PanelLayout(const BlockFormat& format)
      : header_bytes(format.has_minimum() ? 2 * half_plane : half_plane),
        factor_bytes(format.groups > 1 ? 2 * panel_width : 0),
        group_bytes(factor_bytes + static_cast<std::size_t>(format.bits) * word_plane),
        block_bytes(header_bytes + format.groups * group_bytes) {}

  std::size_t header_bytes;
  std::size_t factor_bytes;
  std::size_t group_bytes;
  std::size_t block_bytes;
};

/// 32 columns of a row, of which column i is about scale x byte i of `quads`.
struct ActivationGroup {
  std::array<std::int32_t, group_quads> quads;
  float scale;
  /// Of the rounded columns.
  float sum;
  /// What takes the weights' `zero` out of a product of codes: for the group, or for each half of it.
  std::array<std::int32_t, 2> corrections;
};

/// Room for one block of rows, as [group][row]. Weights share it, so that a product allocates nothing.
struct ActivationStore {
  explicit ActivationStore(std::size_t most_inputs);

  std::size_t inputs;
  std::shared_ptr<void> groups;
  std::mutex in_use;
};

std::size_t quantized_panel_bytes(const WeightShape& shape);

/// Writes rows `first` to `last`, which lie in one panel, from their blocks as a file has them.
void pack_quantized_rows(const PackedWeights& weights, std::size_t first, std::size_t last,
                         const std::byte* from);

}  // namespace collectives::detail
