// Inputs that differ by rank and position, and whose reductions do not depend on the order of the ranks.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "workload/case.h"

namespace collectives::bench {

/// A rank's input is this, repeated. Its length is prime, so a chunk that lands in the wrong place shows.
std::vector<std::byte> input_tile(const Case& call, int rank);

/// Fills `destination` with copies of `tile`.
void repeat(std::span<const std::byte> tile, std::span<std::byte> destination);

/// The number of elements in `output` that are not what `rank` must get.
std::size_t count_wrong(const Case& call, int rank, std::span<const std::byte> output);

/// What an output holds before a checked call, so that a call that writes nothing shows.
inline constexpr std::byte poison{0xa5};

inline std::span<std::byte> bytes_of(Buffer buffer) {
  return {static_cast<std::byte*>(buffer.data()), buffer.size_bytes()};
}

}  // namespace collectives::bench
