#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "algorithms/reduce/reduce.h"
#include "base/names.h"

namespace collectives::detail {

using Inputs = std::span<const std::byte* const>;
using Kernel = void (*)(double divisor, Inputs inputs, std::size_t count, std::byte* out, SideCopy refill);
/// The last is for sum_of_blocks.
using KernelsByOp = std::array<Kernel, reduce_op_names.size() + 1>;

/// For one type that is computed with as float32. Those after the first two are only for is_training_float().
struct FloatKernels {
  void (*widen)(const std::byte* in, std::size_t count, float scale, std::byte* out) = nullptr;
  void (*narrow)(const std::byte* in, std::size_t count, std::byte* out) = nullptr;
  void (*quantize)(const std::byte* in, std::size_t count, float scale, QuantizedBlock* out) = nullptr;
  void (*dequantize)(const QuantizedBlock* in, std::size_t count, std::byte* out) = nullptr;
  void (*weighted_sum)(std::span<const Term> terms, std::size_t count, std::byte* out) = nullptr;
};

/// One SIMD target's kernels, in the order of DataType's and ReduceOp's values.
struct KernelTable {
  std::int64_t target;
  std::array<KernelsByOp, data_type_names.size()> by_type;
  /// From float16 on.
  std::array<FloatKernels, 6> by_float;
  void (*copy_in_step)(SideCopy first, SideCopy second, SideCopy third, std::size_t bytes);

  const FloatKernels& of_float(DataType type) const noexcept {
    return by_float[static_cast<std::size_t>(type) - static_cast<std::size_t>(DataType::float16)];
  }
  Kernel find(const Reduction& reduction) const noexcept {
    return by_type[static_cast<std::size_t>(reduction.type)][static_cast<std::size_t>(reduction.op)];
  }
};

}  // namespace collectives::detail
