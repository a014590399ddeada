// Quantised weights. PackedTable, in kernels.h, has the layout.
#pragma once

#include "compute/cuda/common.cuh"

namespace collectives::detail::kernels {

/// `input_group` weights as they are stored.
struct PackedGroup {
  /// Of a warp's loads, for each output.
  static constexpr int batch = 4;

  unsigned nibbles;
  unsigned high;
  std::uint16_t scale;
  std::uint16_t minimum;
  std::uint16_t factors;

  __device__ void load(const PackedTable& weights, int output, int group) {
    const auto* const row = static_cast<const std::uint8_t*>(weights.data) + output * weights.stride;
    const auto* const scales = reinterpret_cast<const std::uint16_t*>(row + weights.scales_at);
    const auto at = static_cast<unsigned>(group);
    const unsigned block = weights.has_factors ? at / 32 : at / 4;
    nibbles = __ldg(reinterpret_cast<const unsigned*>(row) + at);
    high = weights.high_bits == 0
               ? 0
               : __ldg(reinterpret_cast<const unsigned*>(row + weights.high_at) + at * weights.high_bits / 4);
    scale = __ldg(scales + (weights.zero == 0 ? 2 * block : block));
    minimum = weights.zero == 0 ? __ldg(scales + 2 * block + 1) : 0;
    factors = weights.has_factors
                  ? __ldg(reinterpret_cast<const std::uint16_t*>(row + weights.factors_at) + at / 4)
                  : 0x0101;
  }

  /// The same float32 numbers as dequantize() gives, since only the last addition rounds.
  __device__ float4 quad(const PackedTable& weights, int group, int which) const {
    const auto at = static_cast<unsigned>(group);
    const unsigned high_mask = 0x01010101U * ((1U << weights.high_bits) - 1);
    const unsigned codes = (nibbles >> 4 * which & 0x0f0f0f0fU) |
                           (high >> (2 * at + which) * weights.high_bits % 8 & high_mask) << 4;
    const auto factor = [&](bool second) {
      return static_cast<float>(static_cast<std::int8_t>(second ? factors >> 8 : factors));
    };
    const float step = widen(scale, Format::float16) * factor(weights.zero != 0 && at % 4 >= 2);
    const float offset = widen(minimum, Format::float16) * factor(true);
    // A byte under the exponent of 2^23 is converted by a subtraction, which is faster than a conversion.
    const float bias = 0x1p23F + static_cast<float>(weights.zero);
    const auto weight = [&](unsigned byte) {
      return step * (__uint_as_float(__byte_perm(codes, 0x4b000000U, 0x7440U + byte)) - bias) + offset;
    };
    return {weight(0), weight(1), weight(2), weight(3)};
  }
};

COLLECTIVES_KERNEL unpack_rows(PackedTable weights, int inputs, Rows<std::uint16_t> out, float* scales) {
  const auto* const row = static_cast<const std::uint8_t*>(weights.data) + blockIdx.x * weights.stride;
  const int exponent = row[weights.exponent_at];
  if (first_column() == 0) scales[blockIdx.x] = power_of_two(exponent);
  const auto pair = [shrink = power_of_two(-exponent)](float first, float second) {
    return float16_pair(first * shrink, second * shrink);
  };
  for (int group = first_column(); group < inputs / input_group; group += column_step()) {
    PackedGroup packed;
    packed.load(weights, static_cast<int>(blockIdx.x), group);
    const float4 front = packed.quad(weights, group, 0);
    const float4 back = packed.quad(weights, group, 1);
    reinterpret_cast<uint4*>(row_of(out, blockIdx.x))[group] = {
        pair(front.x, front.y), pair(front.z, front.w), pair(back.x, back.y), pair(back.z, back.w)};
  }
}

}  // namespace collectives::detail::kernels
