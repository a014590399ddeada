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
using KernelsByOp = std::array<Kernel, reduce_op_names.size()>;

/// Between float32 and one 16-bit float.
struct Conversions {
  void (*widen)(const std::byte* in, std::size_t count, float scale, std::byte* out);
  void (*narrow)(const std::byte* in, std::size_t count, std::byte* out);
};

/// One SIMD target's kernels, in the order of DataType's and ReduceOp's values.
struct KernelTable {
  std::int64_t target;
  std::array<KernelsByOp, data_type_names.size()> by_type;
  Conversions float16;
  Conversions bfloat16;
  void (*copy_in_step)(SideCopy first, SideCopy second, SideCopy third, std::size_t bytes);

  const Conversions& conversions(DataType type) const noexcept {
    return type == DataType::float16 ? float16 : bfloat16;
  }
  Kernel find(const Reduction& reduction) const noexcept {
    return by_type[static_cast<std::size_t>(reduction.type)][static_cast<std::size_t>(reduction.op)];
  }
};

}  // namespace collectives::detail
