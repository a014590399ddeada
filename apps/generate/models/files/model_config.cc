#include "models/files/model_config.h"

#include <cmath>
#include <numbers>

#include "models/files/json_file.h"

namespace collectives::detail {
namespace {

constexpr std::int64_t largest_dimension = 1 << 24;

std::size_t dimension(const JsonField& field) { return field.integer(1, largest_dimension); }
std::size_t dimension_or(const JsonField& field, std::size_t otherwise) {
  return field ? dimension(field) : otherwise;
}

/// Returns whether it is Qwen2.
bool check_architecture(const JsonField& root) {
  const bool qwen = root["model_type"].choice({"llama", "qwen2"}) == "qwen2";
  if (const JsonField names = root["architectures"]) {
    for (const JsonField& name : names.items()) name.choice({qwen ? "Qwen2ForCausalLM" : "LlamaForCausalLM"});
  }
  if (const JsonField activation = root["hidden_act"]) activation.choice({"silu", "swish"});
  if (!root["is_causal"].boolean_or(true)) root["is_causal"].reject("only causal attention is supported");
  for (const char* option :
       {"quantization_config", "compression_config", "auto_map", "per_layer_config", "rope_interleaved",
        "use_mrope", "attention_chunk_size", "dual_chunk_attention_config", "transformers_weights"}) {
    root[option].require_off();
  }
  return qwen;
}

void read_sizes(const JsonField& root, bool qwen, ModelConfig& config) {
  config.layers = dimension(root["num_hidden_layers"]);
  config.hidden_size = dimension(root["hidden_size"]);
  config.intermediate_size = dimension(root["intermediate_size"]);
  config.vocabulary_size = dimension(root["vocab_size"]);
  config.context_length = dimension_or(root["max_position_embeddings"], qwen ? 32768 : 2048);
  config.heads = dimension(root["num_attention_heads"]);
  config.kv_heads = dimension_or(root["num_key_value_heads"], config.heads);
  if (config.heads % config.kv_heads != 0) {
    root["num_key_value_heads"].reject("it must divide num_attention_heads, which is {}", config.heads);
  }
  const JsonField head_size = root["head_dim"];
  if (!head_size && config.hidden_size % (2 * config.heads) != 0) {
    root["hidden_size"].reject(
        "without head_dim it must be an even multiple of num_attention_heads, which is {}", config.heads);
  }
  config.head_size = dimension_or(head_size, config.hidden_size / config.heads);
  if (config.head_size % 2 != 0) head_size.reject("rotary positions need an even one");
  if (config.heads * config.head_size > largest_dimension) {
    head_size.reject("{} such heads are wider than {}", config.heads, largest_dimension);
  }
}

void check_full_attention(const JsonField& root, bool qwen, const ModelConfig& config) {
  if (const JsonField types = root["layer_types"]) {
    if (types.items().size() != config.layers) {
      types.reject("it must have one entry for each of the {} layers", config.layers);
    }
    for (const JsonField& type : types.items()) type.choice({"full_attention"});
    return;
  }
  const JsonField window = root["sliding_window"];
  if (!qwen) {
    if (dimension_or(window, config.context_length) < config.context_length) window.require_off();
    return;
  }
  // Qwen2 models name a window even when no layer uses it.
  const JsonField used = root["use_sliding_window"];
  if (!used.boolean_or(false) || window.is(JsonKind::null)) return;
  const JsonField first = root["max_window_layers"];
  const std::size_t first_layer = first ? first.integer(0, largest_dimension) : 28;
  if (first_layer < config.layers && dimension_or(window, 4096) < config.context_length) used.require_off();
}

/// Rounds where PyTorch does, which divides a scalar by a tensor through the tensor's reciprocal.
void scale_as_llama3(const JsonField& root, const JsonField& rope, ModelConfig& config) {
  const auto factor = static_cast<float>(rope["factor"].number(1e-6, 1e9));
  const double low = rope["low_freq_factor"].number(1e-6, 1e9);
  const double high = rope["high_freq_factor"].number(1e-6, 1e9);
  if (high <= low) rope["high_freq_factor"].reject("it must exceed low_freq_factor, which is {}", low);
  constexpr std::string_view length_key = "original_max_position_embeddings";
  const auto length = static_cast<double>(
      dimension_or(root[length_key], dimension_or(rope[length_key], config.context_length)));

  for (float& frequency : config.rotary_frequencies) {
    const float wavelength = 1 / frequency * static_cast<float>(2 * std::numbers::pi);
    if (wavelength > static_cast<float>(length / low)) {
      frequency /= factor;
    } else if (wavelength >= static_cast<float>(length / high)) {
      const float turns = 1 / wavelength * static_cast<float>(length);
      const float blend = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
      frequency = (1 - blend) * frequency / factor + blend * frequency;
    }
  }
}

void require_whole_heads(const JsonField& holder) {
  const JsonField share = holder["partial_rotary_factor"];
  if (share && share.number() != 1) share.reject("only 1 is supported");
}

void read_rotary(const JsonField& root, ModelConfig& config) {
  // transformers 5 writes rope_parameters, with the base inside, but still lets rope_scaling replace it.
  const JsonField rope = root[root["rope_scaling"].is_off() ? "rope_parameters" : "rope_scaling"];
  const JsonField base_field = rope && rope["rope_theta"] ? rope["rope_theta"] : root["rope_theta"];
  if (!base_field && rope.key() == "rope_scaling" && root["rope_parameters"]) {
    rope.reject("rope_parameters is given too; put all in that one");
  }
  const auto base = static_cast<float>(base_field ? base_field.number(1, 1e30) : 10000);
  for (std::size_t column = 0; column < config.head_size; column += 2) {
    const float exponent = static_cast<float>(column) / static_cast<float>(config.head_size);
    config.rotary_frequencies.push_back(1 / static_cast<float>(std::pow(double{base}, double{exponent})));
  }
  require_whole_heads(root);
  if (!rope) return;

  require_whole_heads(rope);
  const JsonField type_field = rope[rope["rope_type"] || !rope["type"] ? "rope_type" : "type"];
  const std::string type = type_field ? type_field.choice({"default", "linear", "llama3"}) : "default";
  if (type == "llama3") {
    rope.allow_only({"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "low_freq_factor",
                     "high_freq_factor", "original_max_position_embeddings"});
    scale_as_llama3(root, rope, config);
  } else if (type == "linear") {
    rope.allow_only({"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"});
    const auto factor = static_cast<float>(rope["factor"].number(1e-6, 1e9));
    for (float& frequency : config.rotary_frequencies) frequency /= factor;
  } else {
    rope.allow_only({"rope_type", "type", "rope_theta", "partial_rotary_factor"});
  }
}

}  // namespace

ModelConfig read_model_config(const std::filesystem::path& folder) {
  ModelConfig config;
  config.path = folder / "config.json";
  const JsonFile file(config.path);
  const JsonField root = file.root();

  const bool qwen = check_architecture(root);
  read_sizes(root, qwen, config);
  check_full_attention(root, qwen, config);
  read_rotary(root, config);
  const JsonField epsilon = root["rms_norm_eps"];
  config.norm_epsilon = static_cast<float>(epsilon ? epsilon.number(0, 1) : 1e-6);
  config.tied_embeddings = root["tie_word_embeddings"].boolean_or(false);
  config.output_bias = !qwen && root["attention_bias"].boolean_or(false);
  config.qkv_bias = qwen || config.output_bias;
  config.mlp_bias = !qwen && root["mlp_bias"].boolean_or(false);

  config.generation = read_generation_config(folder, root, config.vocabulary_size);
  return config;
}

}  // namespace collectives::detail
