// What the quantised formats have in common: each is a run of groups of 32 integer codes, with factors.
#pragma once

#include <collectives/quantization.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace collectives::detail {

inline constexpr std::size_t group_weights = 32;

struct BlockFormat {
  const char* name;
  std::size_t bytes;
  /// In a block. If there are several, each has small integer factors of its own.
  std::size_t groups;
  int bits;
  /// The code of a weight of zero. A format that has none has a minimum instead.
  int zero;
  /// Whether each half of a group has its own scale factor.
  bool has_halves;

  constexpr bool has_minimum() const { return zero == 0; }
  constexpr std::size_t weights() const { return groups * group_weights; }
};

/// In the order of compute::Quantization.
inline constexpr std::array<BlockFormat, 8> block_formats{{{"Q4_0", 18, 1, 4, 8, false},
                                                           {"Q4_1", 20, 1, 4, 0, false},
                                                           {"Q5_0", 22, 1, 5, 16, false},
                                                           {"Q5_1", 24, 1, 5, 0, false},
                                                           {"Q8_0", 34, 1, 8, 128, false},
                                                           {"Q4_K", 144, 8, 4, 0, false},
                                                           {"Q5_K", 176, 8, 5, 0, false},
                                                           {"Q6_K", 210, 8, 6, 32, true}}};

constexpr const BlockFormat& block_format(compute::Quantization format) {
  return block_formats[static_cast<std::size_t>(format)];
}

/// Weight i is scale x scale_factors[i / 16] x (codes[i] - zero) + minimum x minimum_factor.
struct WeightGroup {
  std::array<std::uint8_t, group_weights> codes{};
  /// The bits of float16 numbers, which all groups of a block share.
  std::uint16_t scale = 0;
  std::uint16_t minimum = 0;
  std::array<std::int8_t, 2> scale_factors{1, 1};
  std::int8_t minimum_factor = 1;
};

/// Reads group `index` of a block as a GGUF file has it.
WeightGroup read_group(compute::Quantization format, const std::uint8_t* block, std::size_t index) noexcept;

}  // namespace collectives::detail
