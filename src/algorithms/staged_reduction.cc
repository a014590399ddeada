#include "algorithms/staged_reduction.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/names.h"

namespace collectives::detail {
namespace {

/// Converted elements pass through a tile that stays in the first-level cache.
constexpr std::size_t tile_elements = 1024;
using Tile = std::array<std::byte, tile_elements * sizeof(float)>;

}  // namespace

StagedReduction::StagedReduction(const Reduction& reduction, int ranks)
    : whole_(reduction), partial_{reduction.type, reduction.op} {
  if (is_narrow_float(reduction.type)) partial_.type = DataType::float32;
  if (reduction.op != ReduceOp::avg) return;
  partial_.op = ReduceOp::sum;
  if (reduction.type == DataType::bfloat16) {
    scale_ = 1 / static_cast<float>(std::bit_ceil(static_cast<unsigned>(ranks)));
  }
}

void StagedReduction::combine(Stage stage, std::span<const std::byte* const> operands, std::size_t count,
                              std::byte* out) const noexcept {
  if (count == 0) return;
  if (whole_.type == partial_.type || stage.is_first == stage.is_last) {
    reduce(stage.is_last ? whole_ : partial_, operands, count, out);
  } else if (stage.is_first) {
    combine_widening(operands, count, out);
  } else {
    combine_narrowing(operands, count, out);
  }
}

void StagedReduction::combine_widening(std::span<const std::byte* const> inputs, std::size_t count,
                                       std::byte* out) const {
  alignas(64) Tile tile;
  for (std::size_t at = 0; at < count; at += tile_elements) {
    const std::size_t length = std::min(tile_elements, count - at);
    std::byte* const total = out + at * partial_size();
    widen(whole_.type, inputs[0] + at * element_size(), length, scale_, total);
    for (const std::byte* input : inputs.subspan(1)) {
      widen(whole_.type, input + at * element_size(), length, scale_, tile.data());
      reduce(partial_, std::array<const std::byte*, 2>{total, tile.data()}, length, total);
    }
  }
}

void StagedReduction::combine_narrowing(std::span<const std::byte* const> partials, std::size_t count,
                                        std::byte* out) const {
  const Reduction wide{partial_.type, whole_.op, whole_.divisor * scale_};
  alignas(64) Tile tile;
  for (std::size_t at = 0; at < count; at += tile_elements) {
    const std::size_t length = std::min(tile_elements, count - at);
    const std::size_t offset = at * partial_size();
    reduce(wide, std::array{partials[0] + offset, partials[1] + offset}, length, tile.data());
    narrow(whole_.type, tile.data(), length, out + at * element_size());
  }
}

}  // namespace collectives::detail
