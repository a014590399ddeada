#include "models/files/gguf_config.h"

#include <algorithm>
#include <set>

#include "base/errors.h"
#include "models/files/gguf_vocabulary.h"
#include "models/files/rotary_config.h"

namespace collectives::detail {
namespace {

/// The keys that start with the architecture's name.
class ArchitectureKeys {
 public:
  explicit ArchitectureKeys(const GgufFile& file)
      : file_(file), name_(file["general.architecture"].choice({"llama", "qwen2", "qwen3"})) {}

  const std::string& name() const noexcept { return name_; }
  JsonField operator[](std::string_view key) {
    return file_[*asked_.insert(fmt::format("{}.{}", name_, key)).first];
  }

 private:
  const GgufFile& file_;
  std::string name_;
  std::set<std::string> asked_;  // a missing field refers to its key
};

void require_equal(const JsonField& field, std::size_t value, std::string_view what) {
  if (field && field.number() != static_cast<double>(value))
    field.reject("only {}{} is supported", what, value);
}

void read_gguf_sizes(const GgufFile& file, ArchitectureKeys& keys, ModelConfig& config) {
  config.layers = dimension(keys["block_count"]);
  config.hidden_size = dimension(keys["embedding_length"]);
  config.intermediate_size = dimension(keys["feed_forward_length"]);
  config.context_length = dimension(keys["context_length"]);
  config.heads = dimension(keys["attention.head_count"]);
  config.kv_heads = dimension_or(keys["attention.head_count_kv"], config.heads);
  if (config.heads % config.kv_heads != 0) {
    keys["attention.head_count_kv"].reject("it must divide the number of heads, which is {}", config.heads);
  }
  const JsonField head_size = keys["attention.key_length"];
  config.head_size = dimension_or(head_size, config.hidden_size / config.heads);
  if (config.head_size == 0 || config.head_size % 2 != 0 ||
      config.heads * config.head_size > largest_dimension) {
    head_size.reject("the {} heads must have an even size, and {} columns at most", config.heads,
                     largest_dimension);
  }
  require_equal(keys["attention.value_length"], config.head_size, "the keys' length of ");
  require_equal(keys["rope.dimension_count"], config.head_size, "the heads' size of ");
  config.vocabulary_size = gguf_vocabulary_size(file);
}

void divide_frequencies(const WeightFiles& weights, ModelConfig& config) {
  std::vector<float> divisors(config.rotary_frequencies.size());
  const StoredTensor tensor = weights.get(rotary_divisors_name, {divisors.size()});
  if (tensor.type == DataType::float32) {
    tensor.read_rows(0, tensor.rows, std::as_writable_bytes(std::span(divisors)));
  }
  if (!std::ranges::all_of(divisors, [](float divisor) { return divisor >= 1e-6F; })) {
    throw_invalid("{}: tensor \"{}\" must hold positive F32 numbers", tensor.file->path(), tensor.name);
  }
  std::ranges::transform(config.rotary_frequencies, divisors, config.rotary_frequencies.begin(),
                         std::divides());
}

void read_gguf_rotary(ArchitectureKeys& keys, const WeightFiles& weights, ModelConfig& config) {
  const JsonField base_field = keys["rope.freq_base"];
  const auto base = static_cast<float>(base_field ? base_field.number(1, 1e30) : 10000);
  config.rotary_frequencies = rotary_frequencies(base, config.head_size);
  if (weights.contains(rotary_divisors_name)) divide_frequencies(weights, config);

  const JsonField type_field = keys["rope.scaling.type"];
  const std::string type = type_field ? type_field.choice({"none", "linear", "yarn"}) : "linear";
  // Older files have scale_linear. A factor of 0 stands for none.
  const JsonField factor_field =
      keys[keys["rope.scaling.factor"] ? "rope.scaling.factor" : "rope.scale_linear"];
  const double factor = positive_number_or(factor_field, 1);
  if (type == "linear") {
    for (float& frequency : config.rotary_frequencies) frequency /= static_cast<float>(factor);
  } else if (type == "yarn") {
    if (base == 1) base_field.reject("YaRN needs one above 1");
    const std::size_t length =
        dimension_or(keys["rope.scaling.original_context_length"], config.context_length);
    apply_yarn(
        {.base = base,
         .factor = factor,
         .original_length = static_cast<double>(length),
         .fast_turns = positive_number_or(keys["rope.scaling.yarn_beta_fast"], Yarn().fast_turns),
         .slow_turns = positive_number_or(keys["rope.scaling.yarn_beta_slow"], Yarn().slow_turns),
         .truncates = keys["rope.scaling.yarn_truncate"].boolean_or(true),
         .attention_factor = positive_number_or(keys["rope.scaling.yarn_attn_factor"], yarn_gain(factor))},
        config);
  }
}

GenerationConfig read_gguf_generation(const GgufFile& file) {
  const auto setting = [&](std::string_view key, double least, double most, double otherwise) {
    return file[key] ? file[key].number(least, most) : otherwise;
  };
  GenerationConfig config;
  config.rules.end_tokens = read_gguf_end_tokens(file);
  config.rules.repetition_penalty =
      static_cast<float>(setting("general.sampling.penalty_repeat", 1e-6, 1e6, 1));
  try {
    config.temperature = setting("general.sampling.temp", 0, 100, 1);
    config.top_k = static_cast<std::size_t>(setting("general.sampling.top_k", 0, INT32_MAX, 0));
    config.top_p = setting("general.sampling.top_p", 0, 1, 1);
    config.min_p = setting("general.sampling.min_p", 0, 1, 0);
    file["general.sampling.mirostat"].require_off();
    file["general.sampling.xtc_probability"].require_off();
  } catch (const Error& error) {
    config.sampling_refusal = error.what();
  }
  return config;
}

}  // namespace

void check_gguf_architecture(const GgufFile& file) {
  ArchitectureKeys keys(file);
  if (const JsonField type = file["general.type"]) type.choice({"model"});
  if (const JsonField causal = keys["attention.causal"]; !causal.boolean_or(true)) {
    causal.reject("only causal attention is supported");
  }
  for (const char* option :
       {"expert_count", "attention.max_alibi_bias", "attention.clamp_kqv", "attention.scale",
        "rope.scaling.alpha", "rope.scaling.yarn_log_multiplier", "attn_logit_softcapping",
        "final_logit_softcapping", "logit_scale", "embedding_scale", "residual_scale"}) {
    keys[option].require_off();
  }
  for (const char* option : {"rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"}) {
    require_equal(keys[option], 1, "");
  }
}

ModelConfig read_gguf_config(const GgufFile& file, const WeightFiles& weights) {
  check_gguf_architecture(file);
  ArchitectureKeys keys(file);
  ModelConfig config;
  config.path = file.path();
  config.context_source = "context_length";
  read_gguf_sizes(file, keys, config);
  read_gguf_rotary(keys, weights, config);
  if (const JsonField window = keys["attention.sliding_window"];
      !window.is_off() && dimension(window) < config.context_length) {
    config.context_length = dimension(window);
    config.context_source = "sliding_window";
  }
  config.norm_epsilon = static_cast<float>(keys["attention.layer_norm_rms_epsilon"].number(0, 1));

  config.tied_embeddings = true;  // unless there is a head
  config.qkv_bias = weights.contains("blk.0.attn_q.bias");
  config.output_bias = weights.contains("blk.0.attn_output.bias");
  config.mlp_bias = weights.contains("blk.0.ffn_down.bias");
  config.query_key_norm = keys.name() == "qwen3";
  config.interleaved_heads = keys.name() == "llama";
  config.generation = read_gguf_generation(file);
  return config;
}

}  // namespace collectives::detail
