// Where a tensor lies on disk, in either format.
#pragma once

#include <collectives/quantization.h>
#include <collectives/types.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/files/input_file.h"

namespace collectives::detail {

/// A tensor on disk. It keeps its file open, so it may outlive its WeightFiles. Threads can share it.
struct StoredTensor {
  std::shared_ptr<const InputFile> file;
  std::string name;
  DataType type = DataType::float32;  ///< float16, bfloat16 or float32
  std::uint64_t offset = 0;           ///< In the file.
  std::size_t rows = 0;               ///< The first dimension, so a vector's rows are single elements.
  std::size_t row_bytes = 0;
  /// If it is set, `type` is uint8 and a row is whole blocks.
  std::optional<compute::Quantization> quantization{};
  /// Unless this is 0, the file interleaves the two halves of each head of this many rows, and read_rows()
  /// puts them apart again.
  std::size_t interleaved_head_size = 0;

  std::size_t size_bytes() const noexcept { return rows * row_bytes; }
  /// `out` has count x row_bytes bytes. It allocates nothing.
  void read_rows(std::size_t first, std::size_t count, MutableBytes out) const;
};

/// A type that a model can compute with.
struct TensorType {
  std::string_view name;
  DataType type = DataType::uint8;
  std::optional<compute::Quantization> quantization{};

  /// From a name such as "BF16" or "Q4_K". Null if there is none.
  static const TensorType* named(std::string_view name);
  /// One element, unless it is quantised.
  compute::BlockSize block() const;
};

/// What a file's header says of one tensor.
struct TensorEntry {
  std::string dtype;
  std::vector<std::uint64_t> shape;  ///< The rows come first.
  std::uint64_t begin = 0;           ///< From the start of the file.
  std::uint64_t end = 0;
  std::shared_ptr<const InputFile> file;
};
using TensorEntries = std::map<std::string, TensorEntry>;

}  // namespace collectives::detail
