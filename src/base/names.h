// The names of the public enumerators, in the order of their values.
#pragma once

#include <collectives/types.h>

#include <array>
#include <span>
#include <string_view>

namespace collectives::detail {

inline constexpr auto data_type_names =
    std::to_array<std::string_view>({"int8", "uint8", "int32", "uint32", "int64", "uint64", "float16",
                                     "bfloat16", "float32", "float64", "float8_e4m3", "float8_e5m2"});
inline constexpr auto reduce_op_names =
    std::to_array<std::string_view>({"sum", "product", "min", "max", "avg", "bit_and", "bit_or", "bit_xor"});
inline constexpr auto backend_names =
    std::to_array<std::string_view>({"auto", "shm", "gloo", "nccl", "tcp", "fabric"});
inline constexpr auto error_code_names = std::to_array<std::string_view>(
    {"invalid_argument", "contract_violation", "timeout", "peer_lost", "aborted", "unavailable", "system"});

template <class Enum>
constexpr std::string_view name_in(std::span<const std::string_view> names, Enum value) noexcept {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names[index] : "unknown";
}

constexpr bool is_floating(DataType type) noexcept { return type >= DataType::float16; }
constexpr bool is_float8(DataType type) noexcept { return is_floating(type) && size_of(type) == 1; }
/// Whether it is computed with as float32.
constexpr bool is_narrow_float(DataType type) noexcept { return is_floating(type) && size_of(type) < 4; }
/// Whether it is one of the three types that models are trained in.
constexpr bool is_training_float(DataType type) noexcept {
  return type >= DataType::float16 && type <= DataType::float32;
}
constexpr bool is_bitwise(ReduceOp op) noexcept { return op >= ReduceOp::bit_and; }

}  // namespace collectives::detail
