// The floats that have fewer exponent bits than float32, and so need more than a shift to convert.
#pragma once

#include <cstdint>

namespace collectives::detail {

template <class Storage, int mantissa, int exponent_bias, std::int32_t first_special, std::int32_t quiet_nan>
struct SmallFloatFormat {
  using Bits = Storage;
  static constexpr int mantissa_bits = mantissa;
  static constexpr int bias = exponent_bias;
  /// Magnitudes from this one on are no numbers. It is infinity, unless it is also `nan`.
  static constexpr std::int32_t overflow = first_special;
  static constexpr std::int32_t nan = quiet_nan;

  static constexpr std::int32_t sign = 1 << (8 * sizeof(Bits) - 1);
  // How far the sign and the mantissa lie from float32's.
  static constexpr int sign_shift = 32 - 8 * sizeof(Bits);
  static constexpr int mantissa_shift = 23 - mantissa_bits;
  /// The difference of the two biases, in float32's exponent field.
  static constexpr std::int32_t rebias = (127 - bias) << 23;
};

using Float16Format = SmallFloatFormat<std::uint16_t, 10, 15, 0x7C00, 0x7E00>;
using Float8E4M3Format = SmallFloatFormat<std::uint8_t, 3, 7, 0x7F, 0x7F>;
using Float8E5M2Format = SmallFloatFormat<std::uint8_t, 2, 15, 0x7C, 0x7E>;

}  // namespace collectives::detail
