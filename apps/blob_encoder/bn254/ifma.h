#pragma once

#include <cstddef>

#include "bn254/uint256.h"

namespace blob {

/// Replaces values[i] with its Montgomery product with factors[i], eight at a time with AVX-512's 52-bit
/// multiply-adds. Returns how many it has done, which is none on a CPU without those.
std::size_t multiply_with_ifma(void* values, const void* factors, std::size_t count, const Uint256& modulus,
                               std::uint64_t negated_inverse);

}  // namespace blob
