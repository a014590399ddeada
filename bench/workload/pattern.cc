#include "workload/pattern.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "base/names.h"

namespace collectives::bench {
namespace {

constexpr std::size_t period = 4093;

std::size_t tile_length(const Case& call) { return std::min(period, call.size_bytes() / size_of(call.type)); }

std::uint64_t noise(int rank, std::size_t index) {
  std::uint64_t bits = (static_cast<std::uint64_t>(rank) << 32) + index + 1;
  for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 29)) * 0x9e3779b97f4a7c15;
  return bits ^ (bits >> 32);
}

/// Every whole number up to this one is exact in the type.
std::int64_t exact_limit(DataType type) {
  if (detail::is_float8(type)) return type == DataType::float8_e4m3 ? 16 : 8;
  if (size_of(type) == 1) return 127;
  if (type == DataType::bfloat16) return 256;
  return type == DataType::float16 ? 2048 : 1 << 24;
}

/// A whole number, small enough that any partial reduction over the ranks is exact.
std::int64_t small_value(const Case& call, int rank, std::size_t index) {
  const std::uint64_t bits = noise(rank, index);
  const auto draw = static_cast<std::int64_t>(bits >> 1);
  const auto turn = static_cast<std::int64_t>((rank + index) % call.ranks);
  const std::int64_t limit = exact_limit(call.type);
  if (!reduces(call.collective)) return draw % limit;
  const std::int64_t sign = bits % 2 == 0 || call.op == ReduceOp::avg ? 1 : -1;
  if (call.op == ReduceOp::product)
    return sign * (turn < 3 ? 1 + draw % (detail::is_float8(call.type) ? 2 : 6) : 1);
  if (call.op == ReduceOp::min || call.op == ReduceOp::max) return sign * (draw % limit);
  return turn < limit ? sign * (draw % (std::max<std::int64_t>(limit / call.ranks, 1) + 1)) : 0;
}

/// What the reference computes in.
template <class T>
using Wide = std::conditional_t<std::is_integral_v<T>, T, double>;

template <class T>
T narrow(Wide<T> value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<T>(value);
  } else {
    return T(static_cast<float>(value));
  }
}

template <class T>
Wide<T> input_value(const Case& call, int rank, std::size_t index) {
  if constexpr (std::is_integral_v<T>) {
    const std::uint64_t bits = noise(rank, index);
    if (!reduces(call.collective)) return static_cast<T>(bits);
    // Random bits would drive these three to a constant as ranks are added.
    const std::uint64_t one_bit = std::uint64_t{1} << bits % (8 * sizeof(T));
    if (call.op == ReduceOp::bit_and) return static_cast<T>(~one_bit);
    if (call.op == ReduceOp::bit_or) return static_cast<T>(one_bit);
    if (call.op == ReduceOp::product) return static_cast<T>(bits | 1);
    if (call.op != ReduceOp::avg) return static_cast<T>(bits);
  }
  return static_cast<Wide<T>>(small_value(call, rank, index));
}

template <class T>
T combine(ReduceOp op, T a, T b) {
  if (op == ReduceOp::min) return std::min(a, b);
  if (op == ReduceOp::max) return std::max(a, b);
  if constexpr (std::is_integral_v<T>) {
    const auto wrapping = [](auto value) { return static_cast<std::uint64_t>(value); };
    if (op == ReduceOp::bit_and) return a & b;
    if (op == ReduceOp::bit_or) return a | b;
    if (op == ReduceOp::bit_xor) return a ^ b;
    return static_cast<T>(op == ReduceOp::product ? wrapping(a) * wrapping(b) : wrapping(a) + wrapping(b));
  } else {
    return op == ReduceOp::product ? a * b : a + b;
  }
}

/// The reduction of the inputs of ranks `first` to `last`; of one rank, its input.
template <class T>
std::vector<std::byte> make_tile(const Case& call, int first, int last) {
  std::vector<std::byte> tile(tile_length(call) * sizeof(T));
  for (std::size_t index = 0; index < tile_length(call); ++index) {
    Wide<T> value = input_value<T>(call, first, index);
    for (int rank = first + 1; rank <= last; ++rank) {
      value = combine(call.op, value, input_value<T>(call, rank, index));
    }
    if (call.op == ReduceOp::avg) value = static_cast<Wide<T>>(value / (last - first + 1));
    const T element = narrow<T>(value);
    std::memcpy(&tile[index * sizeof(T)], &element, sizeof(T));
  }
  return tile;
}

std::vector<std::byte> tile_of(const Case& call, int first, int last) {
  // In the order of DataType.
  constexpr std::array makers{make_tile<std::int8_t>,   make_tile<std::uint8_t>, make_tile<std::int32_t>,
                              make_tile<std::uint32_t>, make_tile<std::int64_t>, make_tile<std::uint64_t>,
                              make_tile<Float16>,       make_tile<BFloat16>,     make_tile<float>,
                              make_tile<double>,        make_tile<Float8E4M3>,   make_tile<Float8E5M2>};
  return makers.at(static_cast<std::size_t>(call.type))(call, first, last);
}

bool element_matches(const Case& call, const std::byte* got, const std::byte* expected) {
  std::uint64_t a = 0;
  std::uint64_t b = 0;
  std::memcpy(&a, got, size_of(call.type));
  std::memcpy(&b, expected, size_of(call.type));
  // Only a floating-point average is rounded, and dividing and multiplying by 1/n may differ in the last
  // place. Its values are not negative, so neighbouring numbers have neighbouring bits.
  const bool rounded = reduces(call.collective) && call.op == ReduceOp::avg && detail::is_floating(call.type);
  const unsigned roundings = call.rounds_every_step ? 2 * static_cast<unsigned>(call.ranks) : 1;
  return std::max(a, b) - std::min(a, b) <= (rounded ? roundings : 0U);
}

/// Compares `got` with the repeated `tile`, starting `offset` bytes into the repetition.
std::size_t count_differences(const Case& call, std::span<const std::byte> got,
                              std::span<const std::byte> tile, std::size_t offset) {
  std::size_t wrong = 0;
  while (!got.empty()) {
    const auto expected = tile.subspan(offset % tile.size());
    const std::size_t length = std::min(got.size(), expected.size());
    if (std::memcmp(got.data(), expected.data(), length) != 0) {
      for (std::size_t at = 0; at < length; at += size_of(call.type)) {
        wrong += element_matches(call, &got[at], &expected[at]) ? 0 : 1;
      }
    }
    got = got.subspan(length);
    offset = 0;
  }
  return wrong;
}

/// The rank whose input a collective that reduces nothing puts in one block of `rank`'s output.
int source_of(const Case& call, int rank, int block) {
  switch (call.collective) {
    case Collective::broadcast:
    case Collective::scatter:
      return call.root;
    case Collective::sendrecv:
      return (rank + call.ranks - 1) % call.ranks;
    case Collective::round_trip:
      return rank ^ 1;
    case Collective::copy:
      return rank;
    default:
      return block;
  }
}

}  // namespace

std::vector<std::byte> input_tile(const Case& call, int rank) { return tile_of(call, rank, rank); }

void repeat(std::span<const std::byte> tile, std::span<std::byte> destination) {
  for (std::size_t at = 0; at < destination.size(); at += tile.size()) {
    std::memcpy(&destination[at], tile.data(), std::min(tile.size(), destination.size() - at));
  }
}

std::size_t count_wrong(const Case& call, int rank, std::span<const std::byte> output) {
  const std::size_t block_bytes = call.count * size_of(call.type);
  const std::size_t offset = splits_input(call.collective) ? block_bytes * rank : 0;
  if (reduces(call.collective))
    return count_differences(call, output, tile_of(call, 0, call.ranks - 1), offset);

  std::size_t wrong = 0;
  for (int block = 0; block_bytes * block < output.size(); ++block) {
    wrong += count_differences(call, output.subspan(block_bytes * block, block_bytes),
                               input_tile(call, source_of(call, rank, block)), offset);
  }
  return wrong;
}

}  // namespace collectives::bench
