#include <collectives/error.h>
#include <collectives/types.h>

#include <bit>
#include <cmath>

#include "base/names.h"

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

std::uint32_t half_magnitude(std::uint32_t magnitude) {
  const std::uint32_t exponent = magnitude >> 23;
  if (magnitude > 0x7F800000) return 0x7E00;                                // NaN
  if (exponent >= 127 + 16) return 0x7C00;                                  // infinity
  if (exponent > 112) return shift_rounding(magnitude - (112U << 23), 13);  // a carry raises the exponent
  if (exponent < 102) return 0;
  return shift_rounding((magnitude & 0x7FFFFF) | 0x800000, 126 - exponent);  // subnormal
}

}  // namespace

Float16::Float16(float value) noexcept {
  const auto wide = std::bit_cast<std::uint32_t>(value);
  bits = static_cast<std::uint16_t>(((wide >> 16) & 0x8000) | half_magnitude(wide & 0x7FFFFFFF));
}

Float16::operator float() const noexcept {
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t magnitude = bits & 0x7FFFU;
  std::uint32_t wide = (magnitude << 13) + (112U << 23);
  if (magnitude >= 0x7C00) wide = (magnitude << 13) | 0x7F800000;
  if (magnitude < 0x0400) wide = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>(sign | wide);
}

BFloat16::BFloat16(float value) noexcept {
  const auto wide = std::bit_cast<std::uint32_t>(value);
  bits = static_cast<std::uint16_t>(std::isnan(value) ? (wide >> 16) | 0x40 : shift_rounding(wide, 16));
}

BFloat16::operator float() const noexcept { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

}  // namespace collectives
