// config.json of the Llama family. docs/models.md lists the fields.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "models/files/generation_config.h"

namespace collectives::detail {

/// Every size is at least 1 and at most 2^24, so a product of two cannot overflow.
struct ModelConfig {
  std::string path;  ///< Of config.json, for messages.

  std::size_t layers = 0;
  std::size_t hidden_size = 0;
  std::size_t intermediate_size = 0;
  std::size_t heads = 0;
  std::size_t kv_heads = 0;   ///< Divides `heads`.
  std::size_t head_size = 0;  ///< Even.
  std::size_t vocabulary_size = 0;
  std::size_t context_length = 0;  ///< max_position_embeddings
  float norm_epsilon = 0;

  bool tied_embeddings = false;
  bool qkv_bias = false;     ///< q_proj, k_proj and v_proj
  bool output_bias = false;  ///< o_proj
  bool mlp_bias = false;     ///< gate_proj, up_proj and down_proj

  /// head_size / 2 of them, in radians per position, with any scaling applied.
  std::vector<float> rotary_frequencies;

  GenerationConfig generation;
};

/// Throws invalid_argument naming the file and the field.
ModelConfig read_model_config(const std::filesystem::path& folder);

}  // namespace collectives::detail
