// The tensors of a model: a folder of safetensors files, or a GGUF file with any further parts.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <string>

#include "models/files/stored_tensor.h"

namespace collectives::detail {

/// Reads and checks every header, and no weights. Errors are invalid_argument, naming file and tensor.
class WeightFiles {
 public:
  explicit WeightFiles(const std::filesystem::path& model, const FileOpener& open = open_input_file);

  bool contains(const std::string& name) const { return entries_.contains(name); }
  /// Everything in the files, for finding what a model has no use for.
  const TensorEntries& entries() const noexcept { return entries_; }
  /// Throws if it is missing, has another shape than the model's settings imply, or is of another type.
  StoredTensor get(const std::string& name, std::initializer_list<std::size_t> shape) const;

 private:
  std::string path_;
  /// Where the model's settings are, for messages.
  std::string_view settings_ = "config.json";
  TensorEntries entries_;
};

}  // namespace collectives::detail
