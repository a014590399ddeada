#include "models/tiny_gguf.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "testing/conformance/reference.h"

namespace collectives::test {
namespace {

using detail::encode;

std::string gguf_name(std::string name) {
  for (const auto& [from, to] :
       std::vector<std::pair<std::string, std::string>>{{"model.embed_tokens", "token_embd"},
                                                        {"model.norm", "output_norm"},
                                                        {"lm_head", "output"},
                                                        {"model.layers", "blk"},
                                                        {"input_layernorm", "attn_norm"},
                                                        {"post_attention_layernorm", "ffn_norm"},
                                                        {"o_proj", "output"},
                                                        {"self_attn.", "attn_"},
                                                        {"mlp.", "ffn_"},
                                                        {"_proj", ""}}) {
    if (const std::size_t at = name.find(from); at != std::string::npos) name.replace(at, from.size(), to);
  }
  return name;
}

GgufTensor gguf_tensor(std::vector<std::size_t> shape, const std::vector<double>& values, DataType type) {
  const Bytes bytes = to_elements(type, values);
  return {.shape = std::move(shape),
          .type = type == DataType::float32   ? 0U
                  : type == DataType::float16 ? 1U
                                              : 30U,
          .bytes = {reinterpret_cast<const char*>(bytes.data()), bytes.size()}};
}

/// Takes a row from each half of a head in turn.
std::vector<double> interleave_heads(const TinyTensor& tensor, std::size_t head_size) {
  const std::size_t width = tensor.values.size() / tensor.shape[0];
  std::vector<double> values;
  for (std::size_t head = 0; head < tensor.shape[0]; head += head_size) {
    for (std::size_t pair = 0; pair < head_size / 2; ++pair) {
      for (const std::size_t row : {head + pair, head + head_size / 2 + pair}) {
        std::copy_n(&tensor.values[row * width], width, std::back_inserter(values));
      }
    }
  }
  return values;
}

/// For the scaling in the tiny Llama's config.json.
std::vector<double> llama3_divisors(std::size_t head_size) {
  std::vector<double> divisors;
  for (double column = 0; column < static_cast<double>(head_size); column += 2) {
    const double turns =
        32 / (2 * std::numbers::pi * std::pow(10000, column / static_cast<double>(head_size)));
    const double blend = std::clamp((turns - 1) / 3, 0.0, 1.0);
    divisors.push_back(1 / ((1 - blend) / 8 + blend));
  }
  return divisors;
}

void add_gguf_tokenizer(const std::filesystem::path& folder, const TinyModel& model, GgufContent& content) {
  const auto tokenizer = nlohmann::json::parse(read_file(folder / "tokenizer.json"));
  std::vector<std::string> tokens(model.vocabulary_size);
  for (std::size_t id = 0; id < tokens.size(); ++id) tokens[id] = fmt::format("[PAD{}]", id);
  std::vector<std::uint32_t> kinds(tokens.size(), 5);
  for (const auto& entry : tokenizer["model"]["vocab"].items()) {
    tokens[entry.value()] = entry.key();
    kinds[entry.value()] = 1;
  }
  for (const auto& added : tokenizer["added_tokens"]) {
    tokens[added["id"]] = added["content"];
    kinds[added["id"]] = 3;
  }
  content.metadata.insert(
      {{"tokenizer.ggml.model", gguf_value("gpt2")},
       {"tokenizer.ggml.pre", gguf_value(model.style == TinyModel::Style::llama ? "llama-bpe" : "qwen2")},
       {"tokenizer.ggml.tokens", gguf_value(tokens)},
       {"tokenizer.ggml.token_type", gguf_value(kinds)},
       {"tokenizer.ggml.merges", gguf_value(tokenizer["model"]["merges"].get<std::vector<std::string>>())},
       {"tokenizer.ggml.bos_token_id", gguf_value(std::uint32_t{tiny_begin_token})},
       {"tokenizer.ggml.eos_token_id", gguf_value(std::uint32_t{tiny_end_token})}});
}

}  // namespace

std::string gguf_value(std::uint32_t value) { return encode(std::uint32_t{4}, value); }
std::string gguf_value(float value) { return encode(std::uint32_t{6}, std::bit_cast<std::uint32_t>(value)); }
std::string gguf_value(bool value) { return encode(std::uint32_t{7}, static_cast<char>(value)); }
std::string gguf_value(const std::string& value) { return encode(std::uint32_t{8}, value); }

std::string GgufContent::bytes(std::size_t alignment) const {
  const auto pad = [&](std::string& text) {
    text.append((alignment - text.size() % alignment) % alignment, '\0');
  };
  std::string header = "GGUF" + encode(std::uint32_t{3}, tensors.size(), metadata.size());
  for (const auto& [key, value] : metadata) header += encode(key) + value;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header += encode(name, static_cast<std::uint32_t>(tensor.shape.size()));
    for (std::size_t left = tensor.shape.size(); left > 0; --left) header += encode(tensor.shape[left - 1]);
    header += encode(tensor.type, data.size());
    pad(data += tensor.bytes);
  }
  pad(header);
  return header + data;
}

std::filesystem::path GgufContent::write(const std::filesystem::path& stem, std::uint32_t parts) const {
  const auto path_of = [&](std::uint32_t part) {
    return stem.string() + (parts == 1 ? ".gguf" : fmt::format("-{:05}-of-{:05}.gguf", part + 1, parts));
  };
  std::vector<GgufContent> contents(parts);
  contents[0].metadata = metadata;
  for (std::size_t index = 0; const auto& tensor : tensors) contents[index++ % parts].tensors.insert(tensor);
  for (std::uint32_t part = 0; part < parts; ++part) {
    if (parts > 1) {
      contents[part].metadata.insert(
          {{"split.no", gguf_value(part)},
           {"split.count", gguf_value(parts)},
           {"split.tensors.count", gguf_value(static_cast<std::uint32_t>(tensors.size()))}});
    }
    write_file(path_of(part), contents[part].bytes());
  }
  return path_of(0);
}

GgufContent convert_tiny_model(const std::filesystem::path& folder, const TinyModel& model) {
  const bool is_llama = model.style == TinyModel::Style::llama;
  GgufContent content;
  for (const TinyTensor& tensor : write_tiny_model(folder, model)) {
    const bool interleaves =
        is_llama && (tensor.name.ends_with("q_proj.weight") || tensor.name.ends_with("k_proj.weight"));
    content.tensors[gguf_name(tensor.name)] =
        gguf_tensor(tensor.shape,
                    interleaves ? interleave_heads(tensor, model.head_size)
                                : std::vector<double>(tensor.values.begin(), tensor.values.end()),
                    tensor.shape.size() == 1 ? DataType::float32 : model.type);
  }

  const std::string architecture =
      std::array{"llama", "qwen2", "qwen3"}.at(static_cast<std::size_t>(model.style));
  content.metadata["general.architecture"] = gguf_value(architecture);
  const auto set = [&](const char* key, auto value) {
    content.metadata[architecture + "." + key] = gguf_value(value);
  };
  for (const auto& [key, size] :
       std::vector<std::pair<const char*, std::size_t>>{{"block_count", model.layers},
                                                        {"embedding_length", model.hidden_size},
                                                        {"feed_forward_length", model.intermediate_size},
                                                        {"context_length", model.context_length},
                                                        {"attention.head_count", model.heads},
                                                        {"attention.head_count_kv", model.kv_heads},
                                                        {"attention.key_length", model.head_size}}) {
    set(key, static_cast<std::uint32_t>(size));
  }
  set("attention.layer_norm_rms_epsilon", 1e-5F);
  set("rope.freq_base", 10000.0F);
  if (is_llama) {
    content.tensors["rope_freqs.weight"] =
        gguf_tensor({model.head_size / 2}, llama3_divisors(model.head_size), DataType::float32);
  } else if (model.style == TinyModel::Style::qwen3) {
    set("rope.scaling.type", "yarn");
    set("rope.scaling.factor", 4.0F);
    set("rope.scaling.original_context_length", 32U);
  }
  add_gguf_tokenizer(folder, model, content);
  return content;
}

void use_sentencepiece(GgufContent& content, const std::vector<std::pair<std::string, float>>& pieces) {
  std::vector<std::string> tokens = {"<unk>", "<s>", "</s>"};
  std::vector<std::uint32_t> kinds = {2, 3, 3};
  for (int byte = 0; byte < 256; ++byte) tokens.push_back(fmt::format("<0x{:02X}>", byte));
  kinds.resize(tokens.size(), 6);
  std::vector<float> scores(tokens.size());
  for (const auto& [piece, score] : pieces) {
    tokens.push_back(piece);
    scores.push_back(score);
  }
  kinds.resize(tokens.size(), 1);
  std::erase_if(content.metadata,
                [](const auto& entry) { return entry.first.starts_with("tokenizer.ggml."); });
  content.metadata.insert({{"tokenizer.ggml.model", gguf_value("llama")},
                           {"tokenizer.ggml.tokens", gguf_value(tokens)},
                           {"tokenizer.ggml.token_type", gguf_value(kinds)},
                           {"tokenizer.ggml.scores", gguf_value(scores)},
                           {"tokenizer.ggml.bos_token_id", gguf_value(1U)},
                           {"tokenizer.ggml.eos_token_id", gguf_value(2U)}});
}

}  // namespace collectives::test
