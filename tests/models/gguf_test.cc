#include "models/files/gguf.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cmath>

#include "base/hash.h"
#include "fuzz/gguf_script.h"
#include "models/files/chat_config.h"
#include "models/files/tokenizer.h"
#include "models/files/weight_files.h"
#include "models/llama_files.h"
#include "models/refusal.h"
#include "models/tiny_gguf.h"
#include "testing/conformance/reference.h"

namespace collectives::detail {
namespace {

using test::gguf_value;
using test::GgufContent;

/// Reads in pieces that start and end inside heads.
std::vector<double> values_of(const StoredTensor& tensor) {
  std::vector<double> values;
  for (std::size_t first = 0; first < tensor.rows; first += 7) {
    const std::size_t count = std::min<std::size_t>(7, tensor.rows - first);
    test::Bytes bytes(count * tensor.row_bytes);
    tensor.read_rows(first, count, bytes);
    for (std::size_t at = 0; at < bytes.size() / size_of(tensor.type); ++at) {
      values.push_back(test::element_at(tensor.type, bytes, at));
    }
  }
  return values;
}

class Gguf : public ::testing::Test {
 public:
  std::filesystem::path written() const { return content.write(folder / "model"); }
  void expect_refused(std::initializer_list<std::string_view> parts) const {
    expect_refusal([&] { Tokenizer(LlamaFiles(written()).path); }, parts);
  }

  Scratch folder;
  GgufContent content = test::convert_tiny_model(folder.path(), {.layers = 1, .hidden_size = 32});
};

TEST(GgufModel, HasTheSettingsWeightsAndTokensOfItsOriginal) {
  using enum test::TinyModel::Style;
  for (const test::TinyModel& tiny :
       {test::TinyModel{.style = llama, .type = DataType::bfloat16, .layers = 2},
        test::TinyModel{.style = qwen2, .type = DataType::float16, .tied_embeddings = false, .layers = 1},
        test::TinyModel{.style = qwen3, .layers = 1, .context_length = 32}}) {
    const Scratch folder;
    const LlamaFiles ours(test::convert_tiny_model(folder.path(), tiny).write(folder / "model", tiny.layers));
    const LlamaFiles original(folder.path());
    const auto settings = [](const ModelConfig& config) {
      return std::tuple(config.layers, config.heads, config.kv_heads, config.head_size,
                        config.vocabulary_size, config.context_length, config.norm_epsilon,
                        config.rotary_scale, config.generation.rules.end_tokens);
    };
    EXPECT_EQ(settings(ours.config), settings(original.config));
    for (std::size_t pair = 0; const float frequency : original.config.rotary_frequencies) {
      EXPECT_NEAR(ours.config.rotary_frequencies.at(pair++), frequency, frequency * 1e-6);
    }
    const std::vector<StoredTensor> tensors = ours.tensors();
    ASSERT_EQ(tensors.size(), original.tensors().size());
    for (std::size_t index = 0; const StoredTensor& tensor : original.tensors()) {
      EXPECT_TRUE(values_of(tensors[index++]) == values_of(tensor)) << tensor.name;
    }

    const Tokenizer tokenizer(ours.path);
    const std::string text = "hello the<|end|> 12121 e\u0301\u00e9 [PAD275] aaaaa    \n";
    const Tokens tokens = tokenizer.encode(text);
    EXPECT_EQ(tokens, Tokenizer(folder.path()).encode(text));
    EXPECT_EQ(tokenizer.decode(tokens, SpecialTokens::skip),
              Tokenizer(folder.path()).decode(tokens, SpecialTokens::skip));
    EXPECT_EQ(tokenizer.bytes_of(275, SpecialTokens::keep), "");
  }
}

TEST_F(Gguf, DescribesEachQuantisedTypeAtAnyAlignment) {
  using enum compute::Quantization;
  content.metadata["general.alignment"] = gguf_value(128U);
  for (const auto& [number, format, row_bytes] :
       std::vector<std::tuple<std::uint32_t, compute::Quantization, std::size_t>>{{2, q4_0, 144},
                                                                                  {3, q4_1, 160},
                                                                                  {6, q5_0, 176},
                                                                                  {7, q5_1, 192},
                                                                                  {8, q8_0, 272},
                                                                                  {12, q4_k, 144},
                                                                                  {13, q5_k, 176},
                                                                                  {14, q6_k, 210}}) {
    content.tensors["a"] = {{2, 256}, number, std::string(row_bytes, 'x') + std::string(row_bytes, 'y')};
    test::write_file(folder / "no extension", content.bytes(128));
    const StoredTensor tensor = WeightFiles(folder / "no extension").get("a", {2, 256});
    EXPECT_TRUE(tensor.quantization == format && tensor.type == DataType::uint8) << number;
    std::string row(row_bytes, '\0');
    tensor.read_rows(1, 1, std::as_writable_bytes(std::span(row)));
    EXPECT_EQ(row, std::string(row_bytes, 'y'));
  }
}

TEST_F(Gguf, NamesTheTensorThatItRefuses) {
  const GgufContent good = content;
  const std::string name = "blk.0.ffn_up.weight";
  const test::GgufTensor& up = good.tensors.at(name);
  for (const auto& [tensor, complaint] : std::vector<std::pair<test::GgufTensor, std::string_view>>{
           {{up.shape, 11, up.bytes}, "has the type Q3_K, but only F32"},
           {{up.shape, 999, up.bytes}, "has the type 999"},
           {{up.shape, 12, up.bytes}, "has rows of 32, but Q4_K needs a multiple of 256"},
           {{{32, 80}, 0, up.bytes}, "is [32, 80], but the metadata calls for [80, 32]"},
           {{{1UL << 40, 1UL << 40}, 0, up.bytes}, "is damaged"},
           {{{}, 0, up.bytes}, "it has 0 dimensions"},
           {{up.shape, 1, up.bytes}, "damaged"}}) {
    content.tensors[name] = tensor;
    expect_refused({"model.gguf: ", name, complaint});
  }
  content.tensors.erase(name);
  expect_refused({"it lacks", name});
  content = good;
  content.tensors["blk.0.ffn_norm.weight"] = {{32}, 8, std::string(34, '\0')};
  expect_refused({"blk.0.ffn_norm.weight", "Q8_0", "for a vector"});
  content = good;
  content.tensors["blk.1.ffn_up.weight"] = up;
  expect_refused({"blk.1.ffn_up.weight", "block_count is 1"});
  content = good;
  content.tensors["rope_freqs.weight"].bytes.replace(0, 4, 4, '\0');
  expect_refused({"rope_freqs.weight", "positive"});
}

TEST_F(Gguf, SaysWhereAFileIsCutOrOfAnotherKind) {
  const std::string whole = content.bytes();
  const auto with_version = [&](std::uint32_t version) { return "GGUF" + encode(version) + whole.substr(8); };
  for (const auto& [bytes, complaint] : std::vector<std::pair<std::string, std::string_view>>{
           {whole.substr(0, whole.size() - 1), R"(but tensor "token_embd.weight" ends)"},
           {whole.substr(0, whole.find("blk.0.ffn_up.weight") + 25),
            R"(tensor "blk.0.ffn_up.weight" runs past the end)"},
           {whole.substr(0, whole.find("[PAD275]")), R"(key "tokenizer.ggml.tokens" runs past the end)"},
           {"", "not a GGUF file"},
           {"<!DOCTYPE html>", R"(it starts with "<!DOCTYP")"},
           {"version https://git-lfs", "git lfs pull"},
           {with_version(1), "version 1"},
           {with_version(3 << 24), "big-endian"},
           {whole.substr(0, 8) + encode(1UL << 60) + whole.substr(16), "the limits are"}}) {
    test::write_file(folder / "bad.gguf", bytes);
    expect_refusal([&] { LlamaFiles(folder / "bad.gguf"); }, {"bad.gguf: ", complaint});
  }
}

TEST_F(Gguf, NamesTheKeyThatItRefuses) {
  const GgufContent good = content;
  for (const auto& [key, value] : std::map<std::string, std::string>{
           {"general.architecture", gguf_value("gemma3")},
           {"general.alignment", gguf_value(48U)},
           {"general.type", gguf_value("adapter")},
           {"llama.block_count", gguf_value(0U)},
           {"llama.expert_count", gguf_value(8U)},
           {"llama.attention.causal", gguf_value(false)},
           {"llama.attention.head_count_kv", gguf_value(3U)},
           {"llama.attention.key_length", gguf_value(15U)},
           {"llama.attention.value_length", gguf_value(8U)},
           {"llama.rope.dimension_count", gguf_value(8U)},
           {"llama.rope.freq_base", gguf_value(NAN)},
           {"llama.rope.scaling.type", gguf_value("longrope")},
           {"tokenizer.ggml.model", gguf_value("bert")},
           {"tokenizer.ggml.pre", gguf_value("chameleon")},
           {"tokenizer.ggml.eos_token_id", gguf_value(280U)},
           {"tokenizer.ggml.token_type", gguf_value(std::vector{1U})},
           {"tokenizer.ggml.merges", gguf_value(std::vector<std::string>{"x y"})},
           {"split.count", gguf_value(2U)}}) {
    content = good;
    content.metadata[key] = value;
    expect_refused({"model.gguf: " + key + " is "});
  }
}

TEST_F(Gguf, ReadsScalingAWindowAndTheSettingsOfGeneration) {
  const float unscaled = LlamaFiles(written()).config.rotary_frequencies[1];
  content.metadata.insert({{"llama.rope.scale_linear", gguf_value(4.0F)},
                           {"llama.attention.sliding_window", gguf_value(50U)},
                           {"general.sampling.top_k", gguf_value(20U)},
                           {"general.sampling.penalty_repeat", gguf_value(1.25F)},
                           {"tokenizer.ggml.eot_token_id", gguf_value(7U)}});
  std::string& tokens = content.metadata["tokenizer.ggml.tokens"];
  tokens.replace(tokens.find("<|begin|>") - 8, 17, encode(std::string("<|eot_id|>")));
  const ModelConfig config = LlamaFiles(written()).config;
  EXPECT_EQ(config.rotary_frequencies[1], unscaled / 4);
  EXPECT_EQ(config.context_length, 50U);
  EXPECT_EQ(config.generation.top_k, 20U);
  EXPECT_EQ(config.generation.rules.repetition_penalty, 1.25F);
  EXPECT_EQ(config.generation.rules.end_tokens, (Tokens{7, test::tiny_begin_token, test::tiny_end_token}));
}

TEST_F(Gguf, GivesTheChatTemplateWithTheTokensThatItMayName) {
  EXPECT_FALSE(has_chat_template(written()));
  expect_refusal([&] { read_chat_config(written()); }, {"model.gguf has no chat template"});
  content.metadata["tokenizer.chat_template"] = gguf_value("{{ bos_token }}");
  EXPECT_TRUE(has_chat_template(written()));
  const ChatConfig config = read_chat_config(written());
  EXPECT_EQ(config.source, "{{ bos_token }}");
  EXPECT_EQ(config.special_tokens,
            (std::map<std::string, std::string>{{"bos_token", "<|begin|>"}, {"eos_token", "<|end|>"}}));
  content.metadata["tokenizer.chat_template"] = gguf_value(std::string(2 << 20, 'x'));
  expect_refusal([&] { read_chat_config(written()); }, {"may have at most"});
}

TEST_F(Gguf, ChecksThatThePartsBelongTogether) {
  const std::filesystem::path first = content.write(folder / "model", 3);
  const std::filesystem::path second = folder / "model-00002-of-00003.gguf";
  const std::filesystem::path third = folder / "model-00003-of-00003.gguf";
  expect_refusal([&] { WeightFiles{second}; }, {"does not end in -00001-of-00003.gguf"});
  std::filesystem::rename(third, second);
  expect_refusal([&] { WeightFiles{first}; }, {second.string(), "split.no is 2, but it must be 1"});
  content.write(folder / "model", 3);
  std::filesystem::remove(third);
  expect_refusal([&] { WeightFiles{first}; }, {third.string(), "cannot open"});
  content.metadata["split.tensors.count"] = gguf_value(99U);
  expect_refusal([&] { WeightFiles(content.write(folder / "model", 3)); }, {"split.tensors.count is 99"});
}

TEST_F(Gguf, MergesSentencePiecesByScoreAndThenFromTheLeft) {
  test::use_sentencepiece(content, {{"\u2581", -9},
                                    {"a", -9},
                                    {"b", -9},
                                    {"c", -9},
                                    {"bc", -2},
                                    {"ab", -2},
                                    {"ca", -1},
                                    {"\u2581ab", -3}});
  enum : std::int32_t { begin = 1, end, bytes, space = bytes + 256, a, b, c, bc, ab, ca, space_ab };
  const Tokenizer tokenizer(written());
  EXPECT_EQ(tokenizer.encode("abc"), (Tokens{begin, space_ab, c}));
  EXPECT_EQ(tokenizer.encode("bca"), (Tokens{begin, space, b, ca}));
  const Tokens tokens = tokenizer.encode(" \u00e9</s>bc");
  EXPECT_EQ(tokens, (Tokens{begin, space, space, bytes + 0xC3, bytes + 0xA9, end, space, bc}));
  EXPECT_EQ(tokenizer.decode(tokens, SpecialTokens::skip, TextPlace::start), " \u00e9 bc");

  content.metadata["tokenizer.ggml.add_space_prefix"] = gguf_value(false);
  content.metadata["tokenizer.ggml.add_bos_token"] = gguf_value(false);
  EXPECT_EQ(Tokenizer(written()).encode("abc"), (Tokens{ab, c}));
}

TEST(GgufFuzz, EditedHeadersAreTakenOrRefusedCleanly) {
  const Scratch folder;
  ASSERT_TRUE(run_gguf_script("\1", folder.path()) && run_gguf_script("\2", folder.path()));
  constexpr int scripts = 600;
  int accepted = 0;
  for (int seed = 0; seed < scripts; ++seed) {
    std::string script;
    for (int at = 0; at < 5 + 4 * (seed % 2); ++at) script += static_cast<char>(mix(seed, at));
    accepted += run_gguf_script(script, folder.path()) ? 1 : 0;
  }
  EXPECT_GT(accepted, scripts / 100);
  EXPECT_LT(accepted, scripts / 2);
}

}  // namespace
}  // namespace collectives::detail
