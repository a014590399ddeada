#include <gtest/gtest.h>

#include "models/files/model_config.h"
#include "models/files/safetensors.h"
#include "models/files/tokenizer.h"
#include "models/files/weight_files.h"
#include "models/refusal.h"
#include "models/tiny_model.h"

namespace collectives::detail {
namespace {

using test::TinyModel;

class ModelConfigFile : public ::testing::Test {
 public:
  ModelConfig patched(std::string_view patch, TinyModel::Style style = TinyModel::Style::llama) {
    test::write_tiny_model(folder.path(), {.style = style, .layers = 2, .intermediate_size = 8});
    test::patch_json(folder / "config.json", patch);
    return read_model_config(folder.path());
  }

  Scratch folder;
};

TEST_F(ModelConfigFile, GivesSizesAndBiases) {
  const ModelConfig llama = patched("{}");
  const std::vector sizes = {llama.layers,          llama.hidden_size,   llama.intermediate_size,
                             llama.heads,           llama.kv_heads,      llama.head_size,
                             llama.vocabulary_size, llama.context_length};
  EXPECT_EQ(sizes, (std::vector<std::size_t>{2, 48, 8, 4, 2, 16, 280, 128}));
  EXPECT_EQ(llama.norm_epsilon, 1e-5F);
  EXPECT_TRUE(llama.tied_embeddings && !llama.qkv_bias && !llama.output_bias && !llama.mlp_bias);
  const ModelConfig biased = patched(R"({"attention_bias": true, "mlp_bias": true})");
  EXPECT_TRUE(biased.qkv_bias && biased.output_bias && biased.mlp_bias);
  const ModelConfig qwen = patched("{}", TinyModel::Style::qwen2);
  EXPECT_TRUE(qwen.qkv_bias && !qwen.output_bias && !qwen.mlp_bias);
}

TEST_F(ModelConfigFile, FillsInDefaults) {
  const ModelConfig config = patched(R"({"head_dim": null, "num_key_value_heads": null, "rms_norm_eps": null,
                                         "tie_word_embeddings": null, "rope_theta": null, "rope_scaling": null})");
  EXPECT_TRUE(config.head_size == 12 && config.kv_heads == 4 && !config.tied_embeddings);
  EXPECT_EQ(config.norm_epsilon, 1e-6F);
  EXPECT_EQ(config.rotary_frequencies.at(3), 0.01F);
}

TEST_F(ModelConfigFile, GivesTheFrequenciesOfTransformersInBothSpellings) {
  // From transformers 5.27. The fifth is blended, and those after it are divided by the factor.
  const std::vector llama3 = {1.0F,
                              0.193922758F,
                              0.0376060307F,
                              0.00729266508F,
                              0.000524846022F,
                              3.42810235e-05F,
                              6.64786967e-06F,
                              1.28917316e-06F};
  const char* const old_way =
      R"({"rope_theta": 5e5, "rope_scaling": {"original_max_position_embeddings": 8192}})";
  const char* const new_way = R"({"rope_scaling": null, "rope_parameters": {"rope_type": "llama3",
    "rope_theta": 500000, "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
    "original_max_position_embeddings": 8192}})";
  EXPECT_EQ(patched(old_way).rotary_frequencies, llama3);
  EXPECT_EQ(patched(new_way).rotary_frequencies, llama3);
  const ModelConfig linear =
      patched(R"({"head_dim": 4, "rope_scaling": {"type": "linear", "factor": 4}})", TinyModel::Style::qwen2);
  EXPECT_EQ(linear.rotary_frequencies, (std::vector{0.25F, 0.0025F}));
}

TEST_F(ModelConfigFile, GivesQwen3ItsNormsAndHeads) {
  const ModelConfig plain = patched(R"({"head_dim": null})", TinyModel::Style::qwen3);
  EXPECT_TRUE(plain.query_key_norm && plain.head_size == 128 && !plain.qkv_bias);
  const ModelConfig biased =
      patched(R"({"attention_bias": true, "mlp_bias": true})", TinyModel::Style::qwen3);
  EXPECT_TRUE(biased.qkv_bias && biased.output_bias && !biased.mlp_bias);
}

TEST_F(ModelConfigFile, LengthensTheContextWithYarn) {
  const ModelConfig config = patched(R"({"rope_scaling": {"factor": 8}})", TinyModel::Style::qwen3);
  EXPECT_EQ(config.context_length, 256U);
  EXPECT_FLOAT_EQ(config.rotary_scale, 1.2079442F);
  EXPECT_EQ(patched(R"({"rope_scaling": {"factor": 2}})", TinyModel::Style::qwen3).context_length, 128U);
  EXPECT_EQ(patched(R"({"max_position_embeddings": 16})", TinyModel::Style::qwen3).context_length, 16U);
  expect_refusal([&] { patched(R"({"rope_theta": 1})", TinyModel::Style::qwen3); }, {"rope_theta is 1"});
}

TEST_F(ModelConfigFile, EndsTheContextAtASlidingWindow) {
  const auto context = [&](const std::string& fields) {
    return patched(R"({"architectures": null, "max_position_embeddings": 9000, )" + fields + "}")
        .context_length;
  };
  const std::string mistral = R"("model_type": "mistral")";
  EXPECT_EQ(context(mistral), 4096U);
  EXPECT_EQ(context(mistral + R"(, "sliding_window": 64)"), 64U);
  EXPECT_EQ(context(mistral + R"(, "sliding_window": 10000)"), 9000U);
  EXPECT_EQ(context(mistral + R"(, "layer_types": ["full_attention", "full_attention"])"), 9000U);
  const std::string qwen = R"("model_type": "qwen2", "sliding_window": 16)";
  EXPECT_EQ(context(qwen + R"(, "max_window_layers": 1)"), 9000U);
  const std::string enabled = qwen + R"(, "use_sliding_window": true)";
  EXPECT_EQ(context(enabled + R"(, "max_window_layers": 1)"), 16U);
  EXPECT_EQ(context(enabled + R"(, "max_window_layers": 2)"), 9000U);
  EXPECT_EQ(context(enabled + R"(, "layer_types": ["full_attention", "sliding_attention"])"), 16U);
  EXPECT_EQ(patched(R"({"sliding_window": 64})").context_source, "sliding_window");
}

TEST_F(ModelConfigFile, PrefersTheEndTokensOfTheGenerationConfig) {
  EXPECT_EQ(patched("{}").generation.rules.end_tokens, std::vector{test::tiny_end_token});
  const auto path = folder / "generation_config.json";
  test::write_file(path, R"({"eos_token_id": [7, 9]})");
  EXPECT_EQ(patched("{}").generation.rules.end_tokens, (std::vector{7, 9}));
  test::write_file(path, R"({"eos_token_id": [7, 280]})");
  expect_refusal([&] { patched("{}"); }, {"generation_config.json: eos_token_id[1] is 280", "0 to 279"});
}

TEST_F(ModelConfigFile, TakesTheDecodingSettingsFromOneFile) {
  const char* const penalty = R"({"repetition_penalty": 1.5})";
  EXPECT_EQ(patched(penalty).generation.rules.repetition_penalty, 1.5F);
  test::write_file(folder / "generation_config.json", R"({"eos_token_id": 7, "min_length": 9, "num_beams": 1,
    "min_new_tokens": 2, "suppress_tokens": [3], "bad_words_ids": [[7], [7, 8], [4]], "typical_p": 0.5})");
  const GenerationConfig config = patched(penalty).generation;
  EXPECT_TRUE(config.rules.repetition_penalty == 1 && config.rules.min_length == 0 &&
              config.rules.min_new_tokens == 2);
  EXPECT_EQ(config.rules.banned_runs, (std::vector<Tokens>{{3}, {7, 8}, {4}}));
  EXPECT_NE(config.sampling_refusal.find("typical_p is 0.5"), std::string::npos);
}

TEST_F(ModelConfigFile, RefusesOtherWaysOfDecoding) {
  for (const BadInput& bad : std::initializer_list<BadInput>{
           {R"({"num_beams": 4})", "num_beams is 4"},
           {R"({"forced_eos_token_id": 0})", "forced_eos_token_id is 0"},
           {R"({"stop_strings": ["."]})", "stop_strings"},
           {R"({"sequence_bias": [[[1], 2.0]]})", "sequence_bias"},
           {R"({"repetition_penalty": 0})", "repetition_penalty is 0"},
           {R"({"bad_words_ids": [[]]})", "bad_words_ids[0]"},
       }) {
    test::write_file(folder / "generation_config.json", bad.input);
    expect_refusal([&] { patched("{}"); }, {"generation_config.json: ", bad.complaint});
  }
}

TEST_F(ModelConfigFile, RefusesWhatItCannotCompute) {
  for (const BadInput& bad : std::initializer_list<BadInput>{
           {R"({"model_type": "gpt2"})",
            R"(model_type is "gpt2", but only "llama", "mistral", "qwen2", "qwen3" are)"},
           {R"({"architectures": ["LlamaForSequenceClassification"]})", "architectures[0]"},
           {R"({"hidden_act": "gelu"})", "hidden_act"},
           {R"({"is_causal": false})", "is_causal"},
           {R"({"quantization_config": {"bits": 4}})", "quantization_config"},
           {R"({"rope_interleaved": true})", "rope_interleaved"},
           {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor is 0.5"},
           {R"({"rope_scaling": {"rope_type": "dynamic"}})", R"(rope_scaling.rope_type is "dynamic")"},
           {R"({"rope_scaling": {"beta_fast": 32}})", "rope_scaling.beta_fast"},
           {R"({"rope_scaling": {"factor": null}})", "rope_scaling.factor is missing"},
           {R"({"rope_scaling": {"high_freq_factor": 1}})", "rope_scaling.high_freq_factor"},
           {R"({"rope_theta": null, "rope_parameters": {"rope_theta": 5}})", "rope_scaling is an object"},
           {R"({"rope_theta": 0})", "rope_theta is 0"},
           {R"({"rope_scaling": {"rope_type": "yarn"}})", "rope_scaling.high_freq_factor"},
           {R"({"sliding_window": 0})", "sliding_window is 0"},
           {R"({"layer_types": ["full_attention", "chunked_attention"]})", "layer_types[1]"},
           {R"({"num_key_value_heads": 3})", "num_key_value_heads is 3"},
           {R"({"head_dim": 15})", "head_dim is 15"},
           {R"({"head_dim": null, "hidden_size": 50})", "hidden_size is 50"},
           {R"({"hidden_size": "48"})", R"(hidden_size is "48")"},
           {R"({"vocab_size": 18446744073709551615})", "vocab_size"},
           {R"({"num_hidden_layers": null})", "num_hidden_layers is missing"},
       }) {
    expect_refusal([&] { patched(bad.input); }, {"config.json: ", bad.complaint});
  }
}

TEST(ModelJson, EveryReaderRefusesWhatIsNoPlainObject) {
  const std::string deep = R"({"a":)" + std::string(1'000'000, '[');
  for (const BadInput& bad : std::initializer_list<BadInput>{
           {deep, "nests over 64 deep"},
           {"", "not valid JSON"},
           {"{\"a\": 1,\n}", "line 2"},
           {"{\"a\": \"\xFF\"}", "not valid JSON"},
           {std::string_view("{}\0x", 4), "byte 2 is zero"},
           {"[]", "must be an object"},
           {R"({"a": 1, "a": 2})", "a is 2, but that field appears twice"},
       }) {
    const Scratch folder;
    for (const char* name : {"config.json", "tokenizer.json", weights_index_name}) {
      test::write_file(folder / name, bad.input);
    }
    expect_refusal([&] { read_model_config(folder.path()); }, {"config.json: ", bad.complaint});
    expect_refusal([&] { Tokenizer{folder.path()}; }, {"tokenizer.json: ", bad.complaint});
    expect_refusal([&] { WeightFiles{folder.path()}; }, {"index.json: ", bad.complaint});
  }
}

}  // namespace
}  // namespace collectives::detail
