#include "models/llama_files.h"

#include <algorithm>
#include <bit>
#include <set>

#include "base/errors.h"
#include "base/hash.h"
#include "base/text.h"
#include "models/files/gguf_config.h"

namespace collectives::detail {
namespace {

/// What a format calls the tensors, without .weight or .bias. Those from attention_norm on follow the prefix
/// and a layer's number.
struct TensorNames {
  std::string_view embedding, output_norm, output_head, layer_prefix;
  std::string_view attention_norm, query, key, value, query_norm, key_norm, attention_output;
  std::string_view mlp_norm, gate, up, down;
  /// The setting that counts the layers.
  std::string_view layer_count;
};

constexpr TensorNames safetensors_names{.embedding = "model.embed_tokens",
                                        .output_norm = "model.norm",
                                        .output_head = "lm_head",
                                        .layer_prefix = "model.layers",
                                        .attention_norm = "input_layernorm",
                                        .query = "self_attn.q_proj",
                                        .key = "self_attn.k_proj",
                                        .value = "self_attn.v_proj",
                                        .query_norm = "self_attn.q_norm",
                                        .key_norm = "self_attn.k_norm",
                                        .attention_output = "self_attn.o_proj",
                                        .mlp_norm = "post_attention_layernorm",
                                        .gate = "mlp.gate_proj",
                                        .up = "mlp.up_proj",
                                        .down = "mlp.down_proj",
                                        .layer_count = "num_hidden_layers"};

constexpr TensorNames gguf_names{.embedding = "token_embd",
                                 .output_norm = "output_norm",
                                 .output_head = "output",
                                 .layer_prefix = "blk",
                                 .attention_norm = "attn_norm",
                                 .query = "attn_q",
                                 .key = "attn_k",
                                 .value = "attn_v",
                                 .query_norm = "attn_q_norm",
                                 .key_norm = "attn_k_norm",
                                 .attention_output = "attn_output",
                                 .mlp_norm = "ffn_norm",
                                 .gate = "ffn_gate",
                                 .up = "ffn_up",
                                 .down = "ffn_down",
                                 .layer_count = "block_count"};

/// Looks tensors up, and remembers which.
class TensorFinder {
 public:
  struct Part {
    std::string name;
    std::size_t outputs;
  };

  TensorFinder(const WeightFiles& files, const TensorNames& names) : files_(files), names_(names) {}

  const TensorNames& names() const noexcept { return names_; }

  StoredTensor get(const std::string& name, std::initializer_list<std::size_t> shape) {
    used_.insert(name);
    return files_.get(name, shape);
  }

  StoredTensor weight(std::string_view name, std::initializer_list<std::size_t> shape) {
    return get(fmt::format("{}.weight", name), shape);
  }

  StoredLinear linear(std::initializer_list<Part> parts, std::size_t inputs, bool has_bias) {
    StoredLinear stored;
    for (const Part& part : parts) {
      stored.weights.push_back(weight(part.name, {part.outputs, inputs}));
      if (has_bias) stored.biases.push_back(get(part.name + ".bias", {part.outputs}));
    }
    return stored;
  }

  void refuse_the_rest(const ModelConfig& config) const {
    for (const auto& [name, entry] : files_.entries()) {
      // Old checkpoints saved the frequencies, which follow from the configuration.
      if (used_.contains(name) || name.ends_with(".rotary_emb.inv_freq")) continue;
      throw_invalid("{}: tensor {} has no place in the model that {} describes ({} is {})",
                    entry.file->path(), quote(name), config.path, names_.layer_count, config.layers);
    }
  }

 private:
  const WeightFiles& files_;
  const TensorNames& names_;
  std::set<std::string> used_;
};

StoredDecoder find_decoder(TensorFinder& tensors, const ModelConfig& config, std::size_t index) {
  const TensorNames& names = tensors.names();
  const auto name = [&](std::string_view part) {
    return fmt::format("{}.{}.{}", names.layer_prefix, index, part);
  };
  const std::size_t hidden = config.hidden_size;
  const std::size_t inner = config.intermediate_size;
  const std::size_t queries = config.heads * config.head_size;
  const std::size_t keys = config.kv_heads * config.head_size;
  StoredDecoder decoder;
  decoder.attention_norm = tensors.weight(name(names.attention_norm), {hidden});
  decoder.query_key_value =
      tensors.linear({{name(names.query), queries}, {name(names.key), keys}, {name(names.value), keys}},
                     hidden, config.qkv_bias);
  for (auto* parts : {&decoder.query_key_value.weights, &decoder.query_key_value.biases}) {
    if (!config.interleaved_heads || parts->empty()) continue;
    (*parts)[0].interleaved_head_size = (*parts)[1].interleaved_head_size = config.head_size;
  }
  if (config.query_key_norm) {
    decoder.query_key_norms = {tensors.weight(name(names.query_norm), {config.head_size}),
                               tensors.weight(name(names.key_norm), {config.head_size})};
  }
  decoder.attention_output =
      tensors.linear({{name(names.attention_output), hidden}}, queries, config.output_bias);
  decoder.mlp_norm = tensors.weight(name(names.mlp_norm), {hidden});
  decoder.gate_up =
      tensors.linear({{name(names.gate), inner}, {name(names.up), inner}}, hidden, config.mlp_bias);
  decoder.down = tensors.linear({{name(names.down), hidden}}, inner, config.mlp_bias);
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

LlamaFiles::LlamaFiles(const std::filesystem::path& model, const FileOpener& open) : path(model) {
  const bool is_one_file = is_gguf(model);
  if (!is_one_file) config = read_model_config(model);
  const FileOpener open_once = [&](const std::filesystem::path& file) {
    std::shared_ptr<const InputFile>& kept = files[file.filename()];
    return kept ? kept : kept = open(file);
  };
  const WeightFiles weights(model, open_once);
  if (is_one_file) config = read_gguf_config(GgufFile(open_once(model)), weights);

  const TensorNames& names = is_one_file ? gguf_names : safetensors_names;
  TensorFinder tensors(weights, names);
  if (is_one_file && weights.contains(rotary_divisors_name)) {
    rotary_divisors = tensors.get(rotary_divisors_name, {config.head_size / 2});
  }
  embedding = tensors.weight(names.embedding, {config.vocabulary_size, config.hidden_size});
  for (std::size_t index = 0; index < config.layers; ++index) {
    decoders.push_back(find_decoder(tensors, config, index));
  }
  output_norm = tensors.weight(names.output_norm, {config.hidden_size});
  // Some tied models store the head as well. transformers then uses what is stored.
  const std::string head(names.output_head);
  if (config.tied_embeddings && !weights.contains(head + ".weight")) {
    output_head.weights = {embedding};
  } else {
    output_head = tensors.linear({{head, config.vocabulary_size}}, config.hidden_size, false);
  }
  tensors.refuse_the_rest(config);
}

std::vector<StoredTensor> LlamaFiles::tensors(std::size_t layer) const {
  std::vector<StoredTensor> all;
  const auto add = [&](const std::vector<StoredTensor>& more) {
    all.insert(all.end(), more.begin(), more.end());
  };
  if (layer == 0) return {embedding};
  if (layer > decoders.size()) {
    add({output_norm});
    add(output_head.weights);
    return all;
  }
  const StoredDecoder& decoder = decoders[layer - 1];
  add({decoder.attention_norm, decoder.mlp_norm});
  add(decoder.query_key_norms);
  for (const StoredLinear* linear :
       {&decoder.query_key_value, &decoder.attention_output, &decoder.gate_up, &decoder.down}) {
    add(linear->weights);
    add(linear->biases);
  }
  return all;
}

std::vector<StoredTensor> LlamaFiles::tensors() const {
  std::vector<StoredTensor> all;
  for (std::size_t layer = 0; layer < decoders.size() + 2; ++layer) {
    std::ranges::move(tensors(layer), std::back_inserter(all));
  }
  return all;
}

std::uint64_t LlamaFiles::fingerprint(Progress& progress) const {
  if (original_fingerprint) return *original_fingerprint;
  std::uint64_t hash = std::bit_cast<std::uint32_t>(config.norm_epsilon);
  for (const std::size_t size : {config.hidden_size, config.intermediate_size, config.heads, config.kv_heads,
                                 config.vocabulary_size, config.context_length}) {
    hash = mix(hash, size);
  }
  for (const float frequency : config.rotary_frequencies) {
    hash = mix(hash, std::bit_cast<std::uint32_t>(frequency));
  }
  hash = mix(hash, std::bit_cast<std::uint32_t>(config.rotary_scale));
  for (const StoredTensor& tensor : tensors()) {
    hash = mix_sample(hash, tensor);
    progress.advance();
  }
  return hash;
}

}  // namespace collectives::detail
