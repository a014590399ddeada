#include "models/tiny_model.h"

#include <fmt/format.h>

#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/errors.h"
#include "base/hash.h"
#include "base/wire.h"
#include "testing/conformance/reference.h"

namespace collectives::test {
namespace {

using Json = nlohmann::json;

/// Multiples of 1/128 of `scale`, a power of two, so that 8 significant bits hold them.
TinyTensor random_tensor(std::string name, std::vector<std::size_t> shape, std::uint64_t seed, float scale,
                         float centre = 0) {
  std::vector<float> values(shape.size() == 1 ? shape[0] : shape[0] * shape[1]);
  seed = detail::hash_text(name, seed);
  const std::uint64_t steps = centre == 0 ? 128 : 16;  // the centre takes some of the bits
  for (std::size_t index = 0; index < values.size(); ++index) {
    const auto step = static_cast<float>(detail::mix(seed, index) % (2 * steps + 1));
    values[index] = centre + scale * (step / static_cast<float>(steps) - 1);
  }
  return {std::move(name), std::move(shape), std::move(values)};
}

std::vector<TinyTensor> tiny_weights(const TinyModel& model) {
  std::vector<TinyTensor> tensors;
  const auto add_norm = [&](const std::string& name) {
    tensors.push_back(random_tensor(name + ".weight", {model.hidden_size}, model.seed, 0.25F, 1));
  };
  const auto add_matrix = [&](const std::string& name, std::size_t rows, std::size_t columns,
                              bool bias = false) {
    tensors.push_back(random_tensor(name + ".weight", {rows, columns}, model.seed, 0.25F));
    if (bias) tensors.push_back(random_tensor(name + ".bias", {rows}, model.seed, 0.5F));
  };
  const bool bias = model.style == TinyModel::Style::qwen2;
  add_matrix("model.embed_tokens", model.vocabulary_size, model.hidden_size);
  for (std::size_t layer = 0; layer < model.layers; ++layer) {
    const std::string prefix = fmt::format("model.layers.{}.", layer);
    add_norm(prefix + "input_layernorm");
    add_matrix(prefix + "self_attn.q_proj", model.heads * model.head_size, model.hidden_size, bias);
    add_matrix(prefix + "self_attn.k_proj", model.kv_heads * model.head_size, model.hidden_size, bias);
    add_matrix(prefix + "self_attn.v_proj", model.kv_heads * model.head_size, model.hidden_size, bias);
    if (model.style == TinyModel::Style::qwen3) {
      for (const char* name : {"self_attn.q_norm.weight", "self_attn.k_norm.weight"}) {
        tensors.push_back(random_tensor(prefix + name, {model.head_size}, model.seed, 0.25F, 1));
      }
    }
    add_matrix(prefix + "self_attn.o_proj", model.hidden_size, model.heads * model.head_size);
    add_norm(prefix + "post_attention_layernorm");
    add_matrix(prefix + "mlp.gate_proj", model.intermediate_size, model.hidden_size);
    add_matrix(prefix + "mlp.up_proj", model.intermediate_size, model.hidden_size);
    add_matrix(prefix + "mlp.down_proj", model.hidden_size, model.intermediate_size);
  }
  add_norm("model.norm");
  if (!model.tied_embeddings) add_matrix("lm_head", model.vocabulary_size, model.hidden_size);
  return tensors;
}

void write_weights(const std::filesystem::path& folder, const std::vector<TinyTensor>& tensors,
                   const TinyModel& model) {
  if (model.shards == 1) return write_safetensors(folder / "model.safetensors", tensors, model.type);
  std::vector<std::string> index;
  for (std::size_t shard = 0; shard < model.shards; ++shard) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, model.shards);
    std::vector<TinyTensor> part;
    for (std::size_t at = shard; at < tensors.size(); at += model.shards) {
      part.push_back(tensors[at]);
      index.push_back(fmt::format(R"("{}": "{}")", tensors[at].name, name));
    }
    write_safetensors(folder / name, part, model.type);
  }
  write_file(folder / "model.safetensors.index.json",
             fmt::format(R"({{"metadata": {{}}, "weight_map": {{{}}}}})", fmt::join(index, ", ")));
}

std::string tiny_config(const TinyModel& model) {
  constexpr std::string_view llama = R"("model_type": "llama", "architectures": ["LlamaForCausalLM"],
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                     "original_max_position_embeddings": 32})";
  constexpr std::string_view qwen2 = R"("model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"],
    "sliding_window": 16, "use_sliding_window": false)";
  constexpr std::string_view qwen3 = R"("model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"],
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32})";
  constexpr std::array by_style = {llama, qwen2, qwen3};
  return fmt::format(R"({{{},
    "num_hidden_layers": {}, "hidden_size": {}, "intermediate_size": {}, "num_attention_heads": {},
    "num_key_value_heads": {}, "head_dim": {}, "vocab_size": {}, "max_position_embeddings": {},
    "tie_word_embeddings": {}, "bos_token_id": {}, "eos_token_id": {},
    "hidden_act": "silu", "rms_norm_eps": 1e-05, "rope_theta": 10000.0}})",
                     by_style.at(static_cast<std::size_t>(model.style)), model.layers, model.hidden_size,
                     model.intermediate_size, model.heads, model.kv_heads, model.head_size,
                     model.vocabulary_size, model.context_length, model.tied_embeddings, tiny_begin_token,
                     tiny_end_token);
}

std::string tiny_bpe(bool llama) {
  std::vector<std::string> vocabulary;
  for (int byte = 0, unprintable = 0; byte < 256; ++byte) {
    const bool printable = (byte >= '!' && byte <= '~') || (byte >= 0xA1 && byte != 0xAD);
    vocabulary.push_back(fmt::format(R"("\u{:04x}": {})", printable ? byte : 256 + unprintable++, byte));
  }
  constexpr std::array<std::string_view, tiny_begin_token - 256> merges = {
      "Ġ t",    "h e", "Ġt he", "i n", "Ġ a", "l l", "he ll",
      "hell o", "Ġ Ġ", "ĠĠ ĠĠ", "Ã ©", "1 2", "a a", "aa aa"};
  for (const std::string_view merge : merges) {
    std::string token(merge);
    std::erase(token, ' ');
    vocabulary.push_back(fmt::format(R"("{}": {})", token, vocabulary.size()));
  }
  return fmt::format(R"({{"type": "BPE", "ignore_merges": {}, "vocab": {{{}}}, "merges": ["{}"]}})", llama,
                     fmt::join(vocabulary, ", "), fmt::join(merges, R"(", ")"));
}

std::string tiny_tokenizer(const TinyModel& model) {
  const bool llama = model.style == TinyModel::Style::llama;
  const auto special = [](std::int32_t id, std::string_view content) {
    return fmt::format(R"({{"id": {}, "content": "{}", "single_word": false, "lstrip": false, "rstrip": false,
      "normalized": false, "special": true}})",
                       id, content);
  };
  const std::string pattern =
      fmt::format("{}{}{}", R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N})",
                  llama ? "{1,3}" : "", R"(| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+)");
  const std::string byte_level =
      R"({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false})";
  const std::string begin_template = fmt::format(R"({{"type": "TemplateProcessing",
    "single": [{{"SpecialToken": {{"id": "<|begin|>", "type_id": 0}}}}, {{"Sequence": {{"id": "A", "type_id": 0}}}}],
    "pair": [{{"Sequence": {{"id": "A", "type_id": 0}}}}, {{"Sequence": {{"id": "B", "type_id": 1}}}}],
    "special_tokens": {{"<|begin|>": {{"id": "<|begin|>", "ids": [{}], "tokens": ["<|begin|>"]}}}}}})",
                                                 tiny_begin_token);
  return fmt::format(R"({{"version": "1.0", "added_tokens": [{}, {}], "normalizer": {},
    "pre_tokenizer": {{"type": "Sequence", "pretokenizers": [
      {{"type": "Split", "pattern": {{"Regex": "{}"}}, "behavior": "Isolated", "invert": false}}, {}]}},
    "post_processor": {}, "decoder": {}, "model": {}}})",
                     special(tiny_begin_token, "<|begin|>"), special(tiny_end_token, "<|end|>"),
                     llama ? "null" : R"({"type": "NFC"})", pattern, byte_level,
                     llama ? begin_template : byte_level, byte_level, tiny_bpe(llama));
}

}  // namespace

std::vector<TinyTensor> write_tiny_model(const std::filesystem::path& folder, const TinyModel& model) {
  std::filesystem::create_directories(folder);
  write_file(folder / "config.json", tiny_config(model));
  write_file(folder / "tokenizer.json", tiny_tokenizer(model));
  std::vector<TinyTensor> tensors = tiny_weights(model);
  write_weights(folder, tensors, model);
  return tensors;
}

void write_safetensors(const std::filesystem::path& path, const std::vector<TinyTensor>& tensors,
                       DataType type) {
  const char* dtype = type == DataType::float32 ? "F32" : type == DataType::float16 ? "F16" : "BF16";
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const TinyTensor& tensor : tensors) {
    const Bytes bytes = to_elements(type, std::vector<double>(tensor.values.begin(), tensor.values.end()));
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", tensor.name, dtype,
                          fmt::join(tensor.shape, ","), data.size(), data.size() + bytes.size());
    data.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  header += '}';
  header.resize((header.size() + 7) / 8 * 8, ' ');
  write_file(path, detail::encode(header) + data);
}

std::string read_file(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) detail::throw_errno("read " + path.string());
  std::ostringstream content;
  content << file.rdbuf();
  return content.str();
}

void write_file(const std::filesystem::path& path, std::string_view content) {
  std::ofstream file(path, std::ios::binary);
  if (!(file << content << std::flush)) detail::throw_errno("write " + path.string());
}

void patch_json(const std::filesystem::path& path, std::string_view patch) {
  Json value = Json::parse(read_file(path));
  value.merge_patch(Json::parse(std::string(patch)));
  write_file(path, value.dump());
}

}  // namespace collectives::test
