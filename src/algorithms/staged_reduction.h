#pragma once

#include "algorithms/reduce/reduce.h"

namespace collectives::detail {

/// A reduction that goes from the ranks' inputs through partial results to the result. It keeps the promises
/// of reduce(): partial results of narrow floats are float32, and avg divides once, at the end.
class StagedReduction {
 public:
  struct Stage {
    /// Whether the stage reads the ranks' inputs, and whether it writes the result. Otherwise it reads or
    /// writes partial results.
    bool is_first;
    bool is_last;
  };

  StagedReduction(const Reduction& reduction, int ranks);

  /// The bytes of an element of an input or the result, and of a partial result.
  std::size_t element_size() const noexcept { return size_of(whole_.type); }
  std::size_t partial_size() const noexcept { return size_of(partial_.type); }

  /// Combines the operands from first to last. `out` may be one of them if its elements have the same size.
  /// A stage that is not the first has two operands.
  void combine(Stage stage, std::span<const std::byte* const> operands, std::size_t count,
               std::byte* out) const noexcept;

 private:
  void combine_widening(std::span<const std::byte* const> inputs, std::size_t count, std::byte* out) const;
  void combine_narrowing(std::span<const std::byte* const> partials, std::size_t count, std::byte* out) const;

  Reduction whole_;
  Reduction partial_;
  /// A power of two that keeps the sum for an avg of bfloat16 inside float32's range.
  float scale_ = 1;
};

}  // namespace collectives::detail
