// Which tensors of a model's files make which layer.
#pragma once

#include <filesystem>
#include <vector>

#include "models/files/model_config.h"
#include "models/files/stored_tensor.h"
#include "models/together.h"

namespace collectives::detail {

/// Matrices that multiply the same input. Their types may differ.
struct StoredLinear {
  std::vector<StoredTensor> weights;
  /// One for each matrix, or none.
  std::vector<StoredTensor> biases;
};

struct StoredDecoder {
  StoredTensor attention_norm;
  StoredLinear query_key_value;
  /// q_norm and k_norm, or none.
  std::vector<StoredTensor> query_key_norms;
  StoredLinear attention_output;
  StoredTensor mlp_norm;
  StoredLinear gate_up;
  StoredLinear down;

  std::size_t matrix_bytes() const;
};

/// A model whose files have been checked against each other. It holds no weights.
struct LlamaFiles {
  /// `model` is a folder or a GGUF file. Throws invalid_argument, naming the file and the field or tensor.
  explicit LlamaFiles(const std::filesystem::path& model, const FileOpener& open = open_input_file);

  /// Layer 0 is the embedding, and the one after the decoders is the output's.
  std::vector<StoredTensor> tensors(std::size_t layer) const;
  /// Of all layers.
  std::vector<StoredTensor> tensors() const;

  /// Of the sizes, settings and types, and of a sample of every tensor. That tells two trainings apart, but
  /// may miss a damaged byte.
  std::uint64_t fingerprint(Progress& progress) const;

  std::filesystem::path path;
  /// Those that hold weights, by name.
  std::map<std::string, std::shared_ptr<const InputFile>> files;
  /// Set for a copy of the first rank's model, which lacks the samples.
  std::optional<std::uint64_t> original_fingerprint;

  ModelConfig config;
  /// Already applied to `config`. It has no file if the model has none.
  StoredTensor rotary_divisors;
  StoredTensor embedding;
  std::vector<StoredDecoder> decoders;
  StoredTensor output_norm;
  StoredLinear output_head;
};

}  // namespace collectives::detail
