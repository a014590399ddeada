// A model's weights: model.safetensors, or the shards that model.safetensors.index.json lists.
#pragma once

#include <collectives/quantization.h>
#include <collectives/types.h>

#include <filesystem>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/files/input_file.h"

namespace collectives::detail {

inline constexpr const char* single_weights_name = "model.safetensors";
inline constexpr const char* weights_index_name = "model.safetensors.index.json";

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

  std::size_t size_bytes() const noexcept { return rows * row_bytes; }
  /// `out` has count x row_bytes bytes. It allocates nothing.
  void read_rows(std::size_t first, std::size_t count, MutableBytes out) const;
};

/// What a file's header says of one tensor.
struct TensorEntry {
  std::string dtype;
  std::vector<std::uint64_t> shape;
  std::uint64_t begin = 0;  ///< From the start of the file.
  std::uint64_t end = 0;
  std::shared_ptr<const InputFile> file;
};
using TensorEntries = std::map<std::string, TensorEntry>;

/// Checks that the tensors fill the rest of the file exactly.
TensorEntries read_safetensors_header(const std::shared_ptr<const InputFile>& file);
/// From tensor names to the plain file names of their shards.
std::map<std::string, std::string> read_weights_index(const std::filesystem::path& path);

/// Reads and checks every header, and no weights. Errors are invalid_argument, naming file and tensor.
class WeightFiles {
 public:
  explicit WeightFiles(const std::filesystem::path& folder);

  bool contains(const std::string& name) const { return entries_.contains(name); }
  /// Everything in the files, for finding what a model has no use for.
  const TensorEntries& entries() const noexcept { return entries_; }
  /// Throws if it is missing, has another shape than config.json implies, or is of another type.
  StoredTensor get(const std::string& name, std::initializer_list<std::size_t> shape) const;

 private:
  std::string path_;
  TensorEntries entries_;
};

}  // namespace collectives::detail
