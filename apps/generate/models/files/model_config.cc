#include "models/files/model_config.h"

#include "models/files/json_file.h"
#include "models/files/rotary_config.h"

namespace collectives::detail {
namespace {

/// What a model_type implies, with the defaults of its class in transformers.
struct Family {
  std::string_view architecture;
  std::size_t context_length = 0;
  std::size_t head_size = 0;  ///< 0 shares hidden_size among the heads.
  std::size_t kv_heads = 0;   ///< 0 is one for each head.
  std::size_t window = 0;     ///< 0 is none.
  bool is_qwen = false;
};

Family read_family(const JsonField& root) {
  const std::string& type = root["model_type"].choice({"llama", "mistral", "qwen2", "qwen3"});
  if (type == "llama") return {.architecture = "LlamaForCausalLM", .context_length = 2048};
  if (type == "mistral") {
    return {.architecture = "MistralForCausalLM", .context_length = 131072, .kv_heads = 8, .window = 4096};
  }
  return {.architecture = type == "qwen2" ? "Qwen2ForCausalLM" : "Qwen3ForCausalLM",
          .context_length = 32768,
          .head_size = type == "qwen2" ? 0U : 128U,
          .kv_heads = 32,
          .window = 4096,
          .is_qwen = true};
}

void check_architecture(const JsonField& root, const Family& family) {
  if (const JsonField names = root["architectures"]) {
    for (const JsonField& name : names.items()) name.choice({family.architecture});
  }
  if (const JsonField activation = root["hidden_act"]) activation.choice({"silu", "swish"});
  if (!root["is_causal"].boolean_or(true)) root["is_causal"].reject("only causal attention is supported");
  for (const char* option :
       {"quantization_config", "compression_config", "auto_map", "per_layer_config", "rope_interleaved",
        "use_mrope", "attention_chunk_size", "dual_chunk_attention_config", "transformers_weights"}) {
    root[option].require_off();
  }
}

void read_sizes(const JsonField& root, const Family& family, ModelConfig& config) {
  config.layers = dimension(root["num_hidden_layers"]);
  config.hidden_size = dimension(root["hidden_size"]);
  config.intermediate_size = dimension(root["intermediate_size"]);
  config.vocabulary_size = dimension(root["vocab_size"]);
  config.context_length = dimension_or(root["max_position_embeddings"], family.context_length);
  config.heads = dimension(root["num_attention_heads"]);
  const JsonField kv_heads = root["num_key_value_heads"];
  config.kv_heads =
      dimension_or(kv_heads, kv_heads.missing() && family.kv_heads != 0 ? family.kv_heads : config.heads);
  if (config.heads % config.kv_heads != 0) {
    kv_heads.reject("it must divide num_attention_heads, which is {}", config.heads);
  }
  const JsonField head_size = root["head_dim"];
  if (!head_size && family.head_size == 0 && config.hidden_size % (2 * config.heads) != 0) {
    root["hidden_size"].reject(
        "without head_dim it must be an even multiple of num_attention_heads, which is {}", config.heads);
  }
  config.head_size =
      dimension_or(head_size, family.head_size != 0 ? family.head_size : config.hidden_size / config.heads);
  if (config.head_size % 2 != 0) head_size.reject("rotary positions need an even one");
  if (config.heads * config.head_size > largest_dimension) {
    head_size.reject("{} such heads are wider than {}", config.heads, largest_dimension);
  }
}

bool has_sliding_layer(const JsonField& root, const Family& family, std::size_t layers) {
  // Qwen models name a window even when no layer uses it.
  const bool is_enabled = !family.is_qwen || root["use_sliding_window"].boolean_or(false);
  if (const JsonField types = root["layer_types"]) {
    if (types.items().size() != layers)
      types.reject("it must have one entry for each of the {} layers", layers);
    bool slides = false;
    for (const JsonField& type : types.items()) {
      slides |= type.choice({"full_attention", "sliding_attention"}) == "sliding_attention";
    }
    return is_enabled && slides;
  }
  if (!family.is_qwen || !is_enabled) return is_enabled;
  const JsonField first = root["max_window_layers"];
  return static_cast<std::size_t>(first ? first.integer(0, largest_dimension) : 28) < layers;
}

/// Attention here sees every earlier position. A window does too, until the sequence outgrows it.
void end_context_at_window(const JsonField& root, const Family& family, ModelConfig& config) {
  const JsonField field = root["sliding_window"];
  if (!has_sliding_layer(root, family, config.layers) || field.is(JsonKind::null)) return;
  const std::size_t window = dimension_or(field, family.window);
  if (window == 0 || window >= config.context_length) return;
  config.context_length = window;
  config.context_source = "sliding_window";
}

}  // namespace

ModelConfig read_model_config(const std::filesystem::path& folder) {
  ModelConfig config;
  config.path = folder / "config.json";
  const JsonFile file(config.path);
  const JsonField root = file.root();

  const Family family = read_family(root);
  check_architecture(root, family);
  read_sizes(root, family, config);
  read_rotary(root, config);
  end_context_at_window(root, family, config);
  const JsonField epsilon = root["rms_norm_eps"];
  config.norm_epsilon = static_cast<float>(epsilon ? epsilon.number(0, 1) : 1e-6);
  config.tied_embeddings = root["tie_word_embeddings"].boolean_or(false);
  const std::string& type = root["model_type"].text();
  config.output_bias = (type == "llama" || type == "qwen3") && root["attention_bias"].boolean_or(false);
  config.qkv_bias = type == "qwen2" || config.output_bias;
  config.mlp_bias = type == "llama" && root["mlp_bias"].boolean_or(false);
  config.query_key_norm = type == "qwen3";

  config.generation = read_generation_config(folder, root, config.vocabulary_size);
  return config;
}

}  // namespace collectives::detail
