// A slow and obvious reduction to check the fast ones against, and data to feed both.
#pragma once

#include <collectives/types.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

namespace collectives::test {

using Bytes = std::vector<std::byte>;
using ByteView = std::span<const std::byte>;

/// GCC 12's std::ranges::copy would go a byte at a time.
inline void copy_bytes(ByteView from, std::byte* to) {
  if (!from.empty()) std::memcpy(to, from.data(), from.size());
}

inline constexpr std::array all_types = {DataType::int8,    DataType::uint8,       DataType::int32,
                                         DataType::uint32,  DataType::int64,       DataType::uint64,
                                         DataType::float16, DataType::bfloat16,    DataType::float32,
                                         DataType::float64, DataType::float8_e4m3, DataType::float8_e5m2};
inline constexpr std::array float_types = {DataType::float16, DataType::bfloat16,    DataType::float32,
                                           DataType::float64, DataType::float8_e4m3, DataType::float8_e5m2};

/// The stored bits of a floating-point type's significand.
int fraction_bits(DataType type);

/// The reductions that `type` allows.
std::vector<ReduceOp> ops_for(DataType type);

/// Combines the inputs from first to last, one element at a time, as algorithms/reduce/reduce.h promises.
/// More than `most_in_order` inputs are cut in two, the first half taking the odd one, and the halves'
/// results are combined, as on the network.
Bytes reference_reduce(DataType type, ReduceOp op, std::span<const Bytes> inputs, double divisor,
                       std::size_t most_in_order = SIZE_MAX);

/// Uniform bits: for floats, every exponent and the odd NaN.
Bytes random_bytes(std::size_t bytes, std::uint64_t seed);
/// Values of like size with all their digits set, so that floating-point results need rounding.
Bytes random_values(DataType type, std::size_t count, std::uint64_t seed);
/// Zeros, ones and extremes; for floats also subnormals, infinities and several NaNs.
Bytes special_values(DataType type);
/// A random choice of special_values().
Bytes random_special_values(DataType type, std::size_t count, std::uint64_t seed);

/// Conversion between numbers and elements.
Bytes to_elements(DataType type, std::span<const double> values);
double element_at(DataType type, ByteView elements, std::size_t index);

/// Empty if the bits are the same; otherwise says which element is the first to differ, and how.
std::string difference(DataType type, ByteView actual, ByteView expected);

}  // namespace collectives::test
