// Element-wise reduction of any number of inputs, with vector code chosen at run time.
#pragma once

#include <collectives/types.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace collectives::detail {

struct Reduction {
  DataType type = DataType::float32;
  ReduceOp op = ReduceOp::sum;
  /// What avg divides the sum by: a whole number for integers, and any positive one for floats.
  double divisor = 1;
  /// Whether it may cross a network in QuantizedBlocks. reduce() itself ignores this.
  bool quantized = false;
};

/// A copy that reduce() makes as it goes, of as many bytes as an input has. `to` may be an input, whose cache
/// lines are then overwritten while the core still holds them.
struct SideCopy {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
};

/// Writes `count` elements to `out`, which may be one of the inputs, exactly; nothing else overlaps.
/// Pointers need only their element's alignment.
///
/// The result has the same bits on every CPU and wherever an element falls in a vector:
/// - Inputs are combined from first to last. There is at least one.
/// - Integers wrap, and avg truncates the wrapped sum toward zero.
/// - 8-bit and 16-bit floats are accumulated in float32 and rounded once, to nearest even. Their avg never
///   overflows on the way.
/// - min and max propagate NaN and put -0 below +0. Every NaN result is the positive quiet NaN.
void reduce(const Reduction& reduction, std::span<const std::byte* const> inputs, std::size_t count,
            std::byte* out, SideCopy refill = {}) noexcept;

/// Makes up to three copies of `bytes` bytes in one pass, so that their waits for memory overlap. The second
/// may overwrite what the first reads. The last two are left out if their `to` is null.
void copy_in_step(SideCopy first, SideCopy second, SideCopy third, std::size_t bytes) noexcept;

/// Converts narrow floats of `type` to float32, and multiplies them by `scale`.
void widen(DataType type, const std::byte* in, std::size_t count, float scale, std::byte* out) noexcept;
/// Rounds float32 to narrow floats of `type`, as reduce() does.
void narrow(DataType type, const std::byte* in, std::size_t count, std::byte* out) noexcept;

// The rest is for float16, bfloat16 and float32.

struct Term {
  const std::byte* values;
  float weight;
};

/// Adds the products to zero from first to last, in float32 and with no fused operation, and rounds once.
void weighted_sum(DataType type, std::span<const Term> terms, std::size_t count, std::byte* out) noexcept;

/// Values that are each rounded to a multiple of `step`, which is a 127th of the largest magnitude among
/// them. If any is not finite, all become NaN. A block is a cache line, so no algorithm cuts one.
struct QuantizedBlock {
  static constexpr std::size_t size = 60;

  std::array<std::int8_t, size> steps{};
  float step = 0;
};
static_assert(sizeof(QuantizedBlock) == 64);

/// For a reduce() of uint8 whose bytes are QuantizedBlocks. It adds their values, and quantizes the sums.
inline constexpr auto sum_of_blocks = static_cast<ReduceOp>(static_cast<int>(ReduceOp::bit_xor) + 1);

/// Also multiplies the values by `scale`.
void quantize(DataType type, const std::byte* in, std::size_t count, float scale,
              QuantizedBlock* out) noexcept;
void dequantize(DataType type, const QuantizedBlock* in, std::size_t count, std::byte* out) noexcept;

}  // namespace collectives::detail
