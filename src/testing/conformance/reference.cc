#include "testing/conformance/reference.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <type_traits>

#include "base/names.h"

namespace collectives::test {
namespace {

/// Calls `function` with a value of the C++ type that `type` stands for.
template <class Function>
auto with_type(DataType type, Function function) {
  switch (type) {
    case DataType::int8:
      return function(std::int8_t{});
    case DataType::uint8:
      return function(std::uint8_t{});
    case DataType::int32:
      return function(std::int32_t{});
    case DataType::uint32:
      return function(std::uint32_t{});
    case DataType::int64:
      return function(std::int64_t{});
    case DataType::uint64:
      return function(std::uint64_t{});
    case DataType::float16:
      return function(Float16{});
    case DataType::bfloat16:
      return function(BFloat16{});
    case DataType::float32:
      return function(float{});
    case DataType::float64:
      return function(double{});
    case DataType::float8_e4m3:
      return function(Float8E4M3{});
    case DataType::float8_e5m2:
      return function(Float8E5M2{});
  }
  throw std::invalid_argument("not a DataType");
}

/// What a T is computed in.
template <class T>
using Wide = std::conditional_t<std::is_class_v<T>, float, T>;

template <class T>
Wide<T> get(ByteView elements, std::size_t index) {
  T value{};
  std::memcpy(static_cast<void*>(&value), elements.data() + index * sizeof(T), sizeof(T));
  return static_cast<Wide<T>>(value);
}

template <class T>
void set(Bytes& elements, std::size_t index, T value) {
  std::memcpy(elements.data() + index * sizeof(T), &value, sizeof(T));
}

template <std::integral T>
T combine(ReduceOp op, T a, T b) {
  using Bits = std::make_unsigned_t<T>;
  const std::uint64_t x = static_cast<Bits>(a);
  const std::uint64_t y = static_cast<Bits>(b);
  switch (op) {
    case ReduceOp::product:
      return static_cast<T>(x * y);
    case ReduceOp::min:
      return std::min(a, b);
    case ReduceOp::max:
      return std::max(a, b);
    case ReduceOp::bit_and:
      return static_cast<T>(x & y);
    case ReduceOp::bit_or:
      return static_cast<T>(x | y);
    case ReduceOp::bit_xor:
      return static_cast<T>(x ^ y);
    default:
      return static_cast<T>(x + y);
  }
}

template <std::floating_point T>
T combine(ReduceOp op, T a, T b) {
  if (op == ReduceOp::sum || op == ReduceOp::avg) return a + b;
  if (op == ReduceOp::product) return a * b;
  if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<T>::quiet_NaN();
  const bool a_is_less = a == b ? std::signbit(a) : a < b;
  return a_is_less == (op == ReduceOp::min) ? a : b;
}

template <class T>
Wide<T> fold(ReduceOp op, std::span<const Bytes> inputs, std::size_t index, std::size_t most_in_order,
             Wide<T> scale = 1) {
  if (inputs.size() > most_in_order) {
    const std::size_t half = (inputs.size() + 1) / 2;
    return combine(op, fold<T>(op, inputs.first(half), index, most_in_order, scale),
                   fold<T>(op, inputs.subspan(half), index, most_in_order, scale));
  }
  auto total = static_cast<Wide<T>>(get<T>(inputs[0], index) * scale);
  for (const Bytes& input : inputs.subspan(1)) {
    total = combine(op, total, static_cast<Wide<T>>(get<T>(input, index) * scale));
  }
  return total;
}

template <class T>
T reduce_element(ReduceOp op, std::span<const Bytes> inputs, std::size_t index, double divisor,
                 std::size_t most_in_order) {
  Wide<T> result = fold<T>(op, inputs, index, most_in_order);
  if constexpr (std::is_integral_v<T>) {
    using Largest = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
    return op == ReduceOp::avg ? static_cast<T>(result / static_cast<Largest>(divisor)) : result;
  } else {
    if (op == ReduceOp::avg) {
      const Wide<T> scale = sizeof(T) == 2 && !std::isfinite(result) ? 0x1p-16F : 1;
      result = fold<T>(op, inputs, index, most_in_order, scale) / (static_cast<Wide<T>>(divisor) * scale);
    }
    // Rounding to a type without infinity can give NaN too.
    return T(std::isnan(static_cast<Wide<T>>(T(result))) ? std::numeric_limits<Wide<T>>::quiet_NaN()
                                                         : result);
  }
}

std::uint64_t bits_at(DataType type, ByteView elements, std::size_t index) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, elements.data() + index * size_of(type), size_of(type));
  return bits;
}

Bytes from_bits(DataType type, std::span<const std::uint64_t> bits) {
  Bytes elements(bits.size() * size_of(type));
  for (std::size_t index = 0; index < bits.size(); ++index) {
    std::memcpy(elements.data() + index * size_of(type), &bits[index], size_of(type));
  }
  return elements;
}

}  // namespace

int fraction_bits(DataType type) {
  if (type == DataType::float16) return 10;
  if (type == DataType::bfloat16) return 7;
  if (detail::is_float8(type)) return type == DataType::float8_e4m3 ? 3 : 2;
  return type == DataType::float32 ? 23 : 52;
}

std::vector<ReduceOp> ops_for(DataType type) {
  std::vector ops = {ReduceOp::sum, ReduceOp::product, ReduceOp::min,    ReduceOp::max,
                     ReduceOp::avg, ReduceOp::bit_and, ReduceOp::bit_or, ReduceOp::bit_xor};
  if (detail::is_floating(type)) std::erase_if(ops, detail::is_bitwise);
  return ops;
}

Bytes reference_reduce(DataType type, ReduceOp op, std::span<const Bytes> inputs, double divisor,
                       std::size_t most_in_order) {
  Bytes out(inputs[0].size());
  with_type(type, [&]<class T>(T) {
    for (std::size_t index = 0; index < out.size() / sizeof(T); ++index) {
      set(out, index, reduce_element<T>(op, inputs, index, divisor, most_in_order));
    }
  });
  return out;
}

Bytes random_bytes(std::size_t bytes, std::uint64_t seed) {
  // SplitMix64: unlike the standard engines it costs nothing to seed, and tests seed very many.
  const auto mix = [](std::uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  };
  const std::size_t words = (bytes + 7) / 8;
  const std::uint64_t start = mix(seed + 1);
  Bytes random(words * 8);
  for (std::size_t index = 0; index < words; ++index)
    set(random, index, mix(start + index * 0x9E3779B97F4A7C15));
  random.resize(bytes);
  return random;
}

Bytes random_values(DataType type, std::size_t count, std::uint64_t seed) {
  if (!detail::is_floating(type)) return random_bytes(count * size_of(type), seed);
  const Bytes random = random_bytes(count * 8, seed);
  std::vector<double> values(count);
  for (std::size_t index = 0; index < count; ++index) {
    values[index] = static_cast<double>(get<std::int64_t>(random, index)) * 0x1p-62;
  }
  return to_elements(type, values);
}

Bytes special_values(DataType type) {
  const std::uint64_t sign = std::uint64_t{1} << (8 * size_of(type) - 1);
  if (!detail::is_floating(type)) {
    return from_bits(type, std::to_array<std::uint64_t>(
                               {0, 1, 2, 3, 7, sign - 1, sign, sign + 1, 0ULL - 7, 0ULL - 2, 0ULL - 1}));
  }
  const std::uint64_t least_normal = std::uint64_t{1} << fraction_bits(type);
  const std::uint64_t infinity = sign - least_normal;
  const std::uint64_t one = sign / 2 - least_normal;
  const std::uint64_t half_ulp = one - static_cast<std::uint64_t>(fraction_bits(type) + 1) * least_normal;
  std::vector<std::uint64_t> bits;
  for (const std::uint64_t magnitude : std::to_array<std::uint64_t>(
           {0, 1, 3, least_normal - 1, least_normal, half_ulp, one - least_normal, one, one + 1, infinity - 1,
            infinity, infinity + 1, infinity + least_normal / 2, sign - 1})) {
    bits.push_back(magnitude);
    bits.push_back(magnitude | sign);
  }
  return from_bits(type, bits);
}

Bytes random_special_values(DataType type, std::size_t count, std::uint64_t seed) {
  const Bytes special = special_values(type);
  std::vector<std::uint64_t> bits;
  for (const std::byte choice : random_bytes(count, seed)) {
    bits.push_back(
        bits_at(type, special, static_cast<std::size_t>(choice) % (special.size() / size_of(type))));
  }
  return from_bits(type, bits);
}

Bytes to_elements(DataType type, std::span<const double> values) {
  Bytes elements(values.size() * size_of(type));
  with_type(type, [&]<class T>(T) {
    for (std::size_t index = 0; index < values.size(); ++index) {
      set(elements, index, T(static_cast<Wide<T>>(values[index])));
    }
  });
  return elements;
}

double element_at(DataType type, ByteView elements, std::size_t index) {
  return with_type(type, [&]<class T>(T) { return static_cast<double>(get<T>(elements, index)); });
}

std::string difference(DataType type, ByteView actual, ByteView expected) {
  if (actual.size() != expected.size())
    return fmt::format("{} bytes, not {}", actual.size(), expected.size());
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) return "";
  const auto offset = std::ranges::mismatch(actual, expected).in1 - actual.begin();
  const std::size_t index = static_cast<std::size_t>(offset) / size_of(type);
  return fmt::format("element {} of {} is {} ({:#x}), not {} ({:#x})", index, actual.size() / size_of(type),
                     element_at(type, actual, index), bits_at(type, actual, index),
                     element_at(type, expected, index), bits_at(type, expected, index));
}

}  // namespace collectives::test
