// Weights that have been read from a model's files onto a device.
#pragma once

#include <collectives/compute.h>

#include <optional>
#include <vector>

#include "models/llama_files.h"
#include "models/together.h"

namespace collectives::detail {

struct IndexRange {
  std::size_t first = 0;
  std::size_t count = 0;

  std::size_t end() const noexcept { return first + count; }
  /// The same range, of items that are each `size` long.
  IndexRange times(std::size_t size) const noexcept { return {first * size, count * size}; }
};

/// The part of a StoredLinear that one rank holds. The default is all of it.
struct LinearSlice {
  /// For each matrix, or none.
  std::vector<IndexRange> rows{};
  /// A quantised matrix keeps the whole blocks that cover these.
  std::optional<IndexRange> columns{};
  bool has_bias = true;
};

/// The bytes of the slice's matrices.
std::size_t matrix_bytes(const StoredLinear& stored, const LinearSlice& slice = {});

class Linear {
 public:
  Linear(compute::ComputeDevice& device, const StoredLinear& stored, const LinearSlice& slice,
         Progress& progress);

  /// `in` has a column for each of the stored matrices', with zeros outside the slice. `out` has one for each
  /// row of the slice.
  void multiply(compute::ComputeDevice& device, compute::ConstMatrix in, compute::Matrix out,
                bool accumulate = false) const;

 private:
  /// Adjacent matrices of one type, which a single product serves.
  struct Stack {
    compute::Weights weights;
    std::size_t first_input = 0;
    Tensor bias{};
  };

  std::vector<Stack> stacks_;
};

/// As float32.
Tensor load_vector(compute::ComputeDevice& device, const StoredTensor& stored);

}  // namespace collectives::detail
