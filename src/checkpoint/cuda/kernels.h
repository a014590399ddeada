// The kernel of the erasure code.
#pragma once

#include <vector_types.h>

#include <cstddef>
#include <cstdint>

#include "cuda/kernel.h"

namespace collectives::detail::kernels {

/// The products of one factor with each value of a byte's low 3 bits, its next 3 and its top 2, which are
/// as many bytes as one permute instruction chooses from.
struct ProductTable {
  std::uint32_t low[2];
  std::uint32_t middle[2];
  std::uint32_t top;
};

/// All that a launch needs is in its parameters, so nothing is uploaded, and it can be captured. These
/// limits keep them within 4 KiB.
struct ShardBatch {
  static constexpr int most_inputs = 16;
  static constexpr int most_outputs = 4;
  static constexpr int most_stripes = 64;
  static constexpr int most_shards = 256;

  int inputs;
  int outputs;
  /// Whether the outputs hold the sum of earlier inputs.
  bool accumulate;
  ProductTable tables[most_inputs][most_outputs];
  std::size_t sizes[most_stripes];
  /// By stripe: its inputs, and then its outputs.
  std::uint8_t* shards[most_shards];
};
static_assert(sizeof(ShardBatch) <= 4096);

inline constexpr int combine_threads = 256;
inline constexpr int combine_bytes_per_thread = 16;

/// blocks.y counts the stripes, and any number of blocks.x share the bytes of one.
COLLECTIVES_KERNEL combine_shards(
    const __grid_constant__ ShardBatch batch);  // NOLINT(readability-avoid-const-*)

}  // namespace collectives::detail::kernels
