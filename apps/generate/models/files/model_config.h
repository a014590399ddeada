// config.json of the Llama family. docs/models.md lists the fields.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "models/files/generation_config.h"
#include "models/files/json_file.h"

namespace collectives::detail {

/// A product of two sizes cannot overflow.
inline constexpr std::int64_t largest_dimension = 1 << 24;

inline std::size_t dimension(const JsonField& field) { return field.integer(1, largest_dimension); }
inline std::size_t dimension_or(const JsonField& field, std::size_t otherwise) {
  return field ? dimension(field) : otherwise;
}

/// Every size is at least 1 and at most largest_dimension.
struct ModelConfig {
  std::string path;  ///< Of config.json or the GGUF file, for messages.

  std::size_t layers = 0;
  std::size_t hidden_size = 0;
  std::size_t intermediate_size = 0;
  std::size_t heads = 0;
  std::size_t kv_heads = 0;   ///< Divides `heads`.
  std::size_t head_size = 0;  ///< Even.
  std::size_t vocabulary_size = 0;
  std::size_t context_length = 0;
  /// What sets context_length, for messages.
  std::string_view context_source = "max_position_embeddings";
  float norm_epsilon = 0;

  bool tied_embeddings = false;
  bool qkv_bias = false;        ///< q_proj, k_proj and v_proj
  bool output_bias = false;     ///< o_proj
  bool mlp_bias = false;        ///< gate_proj, up_proj and down_proj
  bool query_key_norm = false;  ///< q_norm and k_norm, on each head
  /// The file holds the rows of q_proj and k_proj in the order for turning neighbouring columns together.
  bool interleaved_heads = false;

  /// head_size / 2 of them, in radians per position, with any scaling applied.
  std::vector<float> rotary_frequencies;
  /// YaRN's attention factor, which multiplies both queries and keys.
  float rotary_scale = 1;

  GenerationConfig generation;
};

/// Throws invalid_argument naming the file and the field.
ModelConfig read_model_config(const std::filesystem::path& folder);

}  // namespace collectives::detail
