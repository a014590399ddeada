// Writes a small model folder with seeded random weights, so that tests need no download.
#pragma once

#include <collectives/types.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "support/scratch.h"

namespace collectives::test {

/// Its tokenizer has the 256 bytes, with their values for ids, then a few merges, then these two.
inline constexpr std::int32_t tiny_begin_token = 270;  ///< <|begin|>, which Llama style puts before a text
inline constexpr std::int32_t tiny_end_token = 271;    ///< <|end|>

struct TinyModel {
  /// Llama has llama3 rope scaling and no biases; Qwen2 has biases on queries, keys and values; Qwen3 has
  /// norms on queries and keys, and YaRN.
  enum class Style { llama, qwen2, qwen3 };

  Style style = Style::llama;
  DataType type = DataType::float32;
  bool tied_embeddings = true;
  std::size_t shards = 1;  ///< With 1 there is no index.
  std::uint64_t seed = 1;

  std::size_t layers = 5;
  std::size_t hidden_size = 48;
  std::size_t intermediate_size = 80;
  std::size_t heads = 4;
  std::size_t kv_heads = 2;
  std::size_t head_size = 16;
  std::size_t vocabulary_size = 280;  ///< At least 272.
  std::size_t context_length = 128;
};

/// Its values are exact in all three types, so a model's numbers depend on neither `type` nor `shards`.
struct TinyTensor {
  std::string name;
  std::vector<std::size_t> shape;
  std::vector<float> values;
};

/// Creates the folder, and returns the weights for a reference to compute with.
std::vector<TinyTensor> write_tiny_model(const std::filesystem::path& folder, const TinyModel& model = {});
void write_safetensors(const std::filesystem::path& path, const std::vector<TinyTensor>& tensors,
                       DataType type);

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view content);
/// Applies a JSON merge patch, in which null removes a field: R"({"hidden_act": "gelu"})".
void patch_json(const std::filesystem::path& path, std::string_view patch);

}  // namespace collectives::test
