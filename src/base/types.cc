#include <collectives/error.h>
#include <collectives/types.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/names.h"
#include "base/small_float.h"

namespace collectives {

std::string_view to_string(DataType type) noexcept { return detail::name_in(detail::data_type_names, type); }
std::string_view to_string(ReduceOp op) noexcept { return detail::name_in(detail::reduce_op_names, op); }
std::string_view to_string(BackendKind kind) noexcept { return detail::name_in(detail::backend_names, kind); }
std::string_view to_string(ErrorCode code) noexcept {
  return detail::name_in(detail::error_code_names, code);
}

std::string_view version() noexcept { return COLLECTIVES_VERSION; }

namespace {

/// value / 2^shift, rounded to nearest with ties to even.
std::uint32_t shift_rounding(std::uint32_t value, unsigned shift) {
  return (value + (1U << (shift - 1)) - 1 + ((value >> shift) & 1U)) >> shift;
}

template <class Format>
std::uint32_t narrow_magnitude(std::uint32_t magnitude) {
  if (magnitude > 0x7F800000) return Format::nan;
  const int exponent = static_cast<int>(magnitude >> 23) - 127 + Format::bias;
  // A carry raises the exponent.
  if (exponent > 0)
    return std::min<std::uint32_t>(shift_rounding(magnitude - Format::rebias, Format::mantissa_shift),
                                   Format::overflow);
  if (exponent < -Format::mantissa_bits) return 0;
  return shift_rounding((magnitude & 0x7FFFFF) | 0x800000,
                        Format::mantissa_shift + 1 - exponent);  // subnormal
}

template <class Format>
typename Format::Bits narrow_bits(float value) {
  const auto wide = std::bit_cast<std::uint32_t>(value);
  return static_cast<typename Format::Bits>((wide >> Format::sign_shift & Format::sign) |
                                            narrow_magnitude<Format>(wide & 0x7FFFFFFF));
}

template <class Format>
float widen_bits(std::uint32_t bits) {
  constexpr float least_subnormal = 1.0F / (1 << (Format::bias - 1 + Format::mantissa_bits));
  const std::uint32_t magnitude = bits & (Format::sign - 1);
  std::uint32_t wide = (magnitude << Format::mantissa_shift) + Format::rebias;
  if (magnitude >= Format::overflow) wide |= 0x7F800000;
  if (magnitude >> Format::mantissa_bits == 0)
    wide = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * least_subnormal);
  return std::bit_cast<float>((bits & Format::sign) << Format::sign_shift | wide);
}

}  // namespace

Float16::Float16(float value) noexcept : bits(narrow_bits<detail::Float16Format>(value)) {}
Float16::operator float() const noexcept { return widen_bits<detail::Float16Format>(bits); }

Float8E4M3::Float8E4M3(float value) noexcept : bits(narrow_bits<detail::Float8E4M3Format>(value)) {}
Float8E4M3::operator float() const noexcept { return widen_bits<detail::Float8E4M3Format>(bits); }

Float8E5M2::Float8E5M2(float value) noexcept : bits(narrow_bits<detail::Float8E5M2Format>(value)) {}
Float8E5M2::operator float() const noexcept { return widen_bits<detail::Float8E5M2Format>(bits); }

BFloat16::BFloat16(float value) noexcept {
  const auto wide = std::bit_cast<std::uint32_t>(value);
  bits = static_cast<std::uint16_t>(std::isnan(value) ? (wide >> 16) | 0x40 : shift_rounding(wide, 16));
}

BFloat16::operator float() const noexcept { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

}  // namespace collectives
