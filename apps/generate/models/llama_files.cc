#include "models/llama_files.h"

#include <algorithm>
#include <bit>
#include <set>

#include "base/errors.h"
#include "base/hash.h"
#include "base/text.h"

namespace collectives::detail {
namespace {

/// Looks tensors up, and remembers which.
class TensorFinder {
 public:
  struct Part {
    std::string name;
    std::size_t outputs;
  };

  explicit TensorFinder(const std::filesystem::path& folder) : files_(folder) {}

  bool contains(const std::string& name) const { return files_.contains(name); }

  StoredTensor get(const std::string& name, std::initializer_list<std::size_t> shape) {
    used_.insert(name);
    return files_.get(name, shape);
  }

  StoredLinear linear(std::initializer_list<Part> parts, std::size_t inputs, bool has_bias) {
    StoredLinear stored;
    for (const Part& part : parts) {
      stored.weights.push_back(get(part.name + ".weight", {part.outputs, inputs}));
      if (has_bias) stored.biases.push_back(get(part.name + ".bias", {part.outputs}));
    }
    return stored;
  }

  void refuse_the_rest(const ModelConfig& config) const {
    for (const auto& [name, entry] : files_.entries()) {
      // Old checkpoints saved the frequencies, which follow from the configuration.
      if (used_.contains(name) || name.ends_with(".rotary_emb.inv_freq")) continue;
      throw_invalid("{}: tensor {} has no place in the model that {} describes (num_hidden_layers is {})",
                    entry.file->path(), quote(name), config.path, config.layers);
    }
  }

 private:
  WeightFiles files_;
  std::set<std::string> used_;
};

StoredDecoder find_decoder(TensorFinder& tensors, const ModelConfig& config, std::size_t index) {
  const auto name = [index](const char* part) { return fmt::format("model.layers.{}.{}", index, part); };
  const std::size_t hidden = config.hidden_size;
  const std::size_t inner = config.intermediate_size;
  const std::size_t queries = config.heads * config.head_size;
  const std::size_t keys = config.kv_heads * config.head_size;
  StoredDecoder decoder;
  decoder.attention_norm = tensors.get(name("input_layernorm.weight"), {hidden});
  decoder.query_key_value = tensors.linear({{name("self_attn.q_proj"), queries},
                                            {name("self_attn.k_proj"), keys},
                                            {name("self_attn.v_proj"), keys}},
                                           hidden, config.qkv_bias);
  if (config.query_key_norm) {
    decoder.query_key_norms = {tensors.get(name("self_attn.q_norm.weight"), {config.head_size}),
                               tensors.get(name("self_attn.k_norm.weight"), {config.head_size})};
  }
  decoder.attention_output =
      tensors.linear({{name("self_attn.o_proj"), hidden}}, queries, config.output_bias);
  decoder.mlp_norm = tensors.get(name("post_attention_layernorm.weight"), {hidden});
  decoder.gate_up =
      tensors.linear({{name("mlp.gate_proj"), inner}, {name("mlp.up_proj"), inner}}, hidden, config.mlp_bias);
  decoder.down = tensors.linear({{name("mlp.down_proj"), hidden}}, inner, config.mlp_bias);
  return decoder;
}

/// Folds in the start of the first and of the middle row, and the end of the last.
std::uint64_t mix_sample(std::uint64_t hash, const StoredTensor& tensor) {
  const std::size_t size = tensor.size_bytes();
  const std::size_t piece = std::min<std::size_t>(size / 2, 128);
  for (const std::size_t start : {std::size_t{0}, tensor.rows / 2 * tensor.row_bytes, size - piece}) {
    hash = hash_text(tensor.file->read_text(tensor.offset + start, piece), hash);
  }
  return mix(mix(hash, size), static_cast<std::uint64_t>(tensor.type));
}

}  // namespace

std::size_t StoredDecoder::matrix_bytes() const {
  std::size_t bytes = 0;
  for (const StoredLinear* linear : {&query_key_value, &attention_output, &gate_up, &down}) {
    for (const StoredTensor& matrix : linear->weights) bytes += matrix.size_bytes();
  }
  return bytes;
}

LlamaFiles::LlamaFiles(const std::filesystem::path& folder) : config(read_model_config(folder)) {
  TensorFinder tensors(folder);
  embedding = tensors.get("model.embed_tokens.weight", {config.vocabulary_size, config.hidden_size});
  for (std::size_t index = 0; index < config.layers; ++index) {
    decoders.push_back(find_decoder(tensors, config, index));
  }
  output_norm = tensors.get("model.norm.weight", {config.hidden_size});
  // Some tied models store the head as well. transformers then uses what is stored.
  if (config.tied_embeddings && !tensors.contains("lm_head.weight")) {
    output_head.weights = {embedding};
  } else {
    output_head = tensors.linear({{"lm_head", config.vocabulary_size}}, config.hidden_size, false);
  }
  tensors.refuse_the_rest(config);
}

std::uint64_t LlamaFiles::fingerprint(Progress& progress) const {
  std::uint64_t hash = std::bit_cast<std::uint32_t>(config.norm_epsilon);
  for (const std::size_t size : {config.hidden_size, config.intermediate_size, config.heads, config.kv_heads,
                                 config.vocabulary_size, config.context_length}) {
    hash = mix(hash, size);
  }
  for (const float frequency : config.rotary_frequencies) {
    hash = mix(hash, std::bit_cast<std::uint32_t>(frequency));
  }
  hash = mix(hash, std::bit_cast<std::uint32_t>(config.rotary_scale));
  const auto add = [&](const StoredTensor& tensor) {
    hash = mix_sample(hash, tensor);
    progress.advance();
  };
  const auto add_linear = [&](const StoredLinear& linear) {
    std::ranges::for_each(linear.weights, add);
    std::ranges::for_each(linear.biases, add);
  };
  add(embedding);
  for (const StoredDecoder& decoder : decoders) {
    add(decoder.attention_norm);
    add_linear(decoder.query_key_value);
    std::ranges::for_each(decoder.query_key_norms, add);
    add_linear(decoder.attention_output);
    add(decoder.mlp_norm);
    add_linear(decoder.gate_up);
    add_linear(decoder.down);
  }
  add(output_norm);
  add_linear(output_head);
  return hash;
}

}  // namespace collectives::detail
