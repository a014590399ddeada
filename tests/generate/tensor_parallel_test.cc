// Stages of several ranks, and quantised matrices.
#include <cmath>
#include <cstring>
#include <random>

#include "generate/command.h"
#include "generate/generating.h"
#include "models/tensor_share.h"

namespace collectives::detail {
namespace {

using compute::Quantization;

/// Neither 2 nor 4 ranks divide these heads, and none divide the MLP or the vocabulary.
test::TinyModel uneven_model(test::TinyModel::Style style) {
  return {.style = style,
          .layers = 2,
          .intermediate_size = 101,
          .heads = 9,
          .kv_heads = 3,
          .vocabulary_size = 281};
}

/// Relative to the largest of the wanted logits. A NaN gives a NaN.
float largest_difference(const Generated& found, const Generated& wanted) {
  float difference = 0;
  float largest = 0;
  for (std::size_t index = 0; index < wanted.logits.size(); ++index) {
    for (std::size_t at = 0; at < wanted.logits[index].size(); ++at) {
      const float error = std::abs(found.logits[index].at(at) - wanted.logits[index][at]);
      if (std::isnan(error)) return error;
      difference = std::max(difference, error);
      largest = std::max(largest, std::abs(wanted.logits[index][at]));
    }
  }
  return difference / largest;
}

TEST(TensorShare, GivesEveryQueryHeadToOneRankBesideItsKeys) {
  for (std::size_t kv_heads = 1; kv_heads <= 8; ++kv_heads) {
    for (std::size_t group = 1; group <= 7; ++group) {
      ModelConfig config;
      config.intermediate_size = config.vocabulary_size = 999;
      config.kv_heads = kv_heads;
      config.heads = kv_heads * group;
      for (int ranks = 1; std::cmp_less_equal(ranks, config.heads); ++ranks) {
        std::size_t next = 0;
        for (int rank = 0; rank < ranks; ++rank) {
          const TensorShare share(config, rank, ranks);
          ASSERT_TRUE(share.heads.count > 0 && share.inner.count > 0 && share.head_runs.size() <= 3);
          ASSERT_LE(share.heads.count, config.heads / ranks + 1);
          for (const auto& [queries, keys] : share.head_runs) {
            for (std::size_t at = 0; at < queries.count; ++at, ++next) {
              ASSERT_EQ(share.heads.first + queries.first + at, next);
              ASSERT_EQ(share.kv_heads.first + keys.first + at / (queries.count / keys.count), next / group);
            }
          }
        }
        ASSERT_EQ(next, config.heads);
      }
    }
  }
}

COLLECTIVES_TEST(TensorParallel, AgreesWithOneRank, 4) {
  GroupCoordinator world = join_on_cpu();
  using Style = test::TinyModel::Style;
  for (const auto& [ranks, style] : {std::pair{2, Style::qwen2}, {3, Style::llama}, {4, Style::qwen3}}) {
    const std::optional<GroupCoordinator> group = first_ranks(world, ranks);
    if (!group) continue;
    const test::SlowModel slow(uneven_model(style));
    for (const bool samples : {false, true}) {
      GenerationRequest request = mixed_request();
      request.max_tokens = 5;
      if (samples) request.sampling = {.temperature = 1.5, .top_k = 50, .seed = 7};
      if (samples) request.repetition_penalty = 2;
      const Generated made = generate_on(*group, slow, request, 1, {{.layers = {{2}}}});
      if (!world.is_first_rank()) continue;
      const Generated wanted = generate_on(lone_rank(), slow, request);
      EXPECT_EQ(made.tokens, wanted.tokens) << ranks << " ranks";
      EXPECT_LT(largest_difference(made, wanted), 1e-5) << ranks << " ranks";
    }
  }
}

COLLECTIVES_TEST(TensorParallel, GivesTheSameBitsWhateverTheStagesAndBatches, 6) {
  GroupCoordinator world = join_on_cpu();
  const test::SlowModel slow(uneven_model(test::TinyModel::Style::llama));
  GenerationRequest request = mixed_request();
  request.max_tokens = 4;
  request.chunk_rows = 96;
  const std::optional<GroupCoordinator> three = first_ranks(world, 3);
  const Generated wanted = three ? generate_on(*three, slow, request, 1, {{.layers = {{2}}}}) : Generated();
  request.chunk_rows = 9;
  request.batch_sequences = 1;
  for (const int first : {0, 1}) {
    const Generated made =
        generate_on(world, slow, request, 1, {{.layers = {{first}, {2 - first}}, .micro_batches = 2}});
    EXPECT_TRUE(!world.is_first_rank() || made.logits == wanted.logits);
  }
}

COLLECTIVES_TEST(TensorParallel, ChoosesAmongTheRanksAsOneRankWould, 2) {
  const GroupCoordinator world = join_on_cpu();
  const test::SlowModel slow({.tied_embeddings = false, .layers = 1});
  const auto first_token = [&] {
    return generate_on(world, slow, {.prompts = {{1}}, .max_tokens = 1}, 1, {{.layers = {{1}}}}).tokens[0];
  };
  std::vector<test::TinyTensor> tensors = slow.tensors();
  std::ranges::fill(std::ranges::find(tensors, "lm_head.weight", &test::TinyTensor::name)->values, 0);
  test::write_safetensors(slow.folder() / "model.safetensors", tensors, DataType::float32);
  EXPECT_EQ(first_token(), world.is_first_rank() ? Tokens{0} : Tokens());
  slow.spoil("lm_head.weight");
  try {
    first_token();
    ADD_FAILURE() << "no error";
  } catch (const Error& error) {
    EXPECT_TRUE(has_text(error.what(), "are not finite")) << error.what();
  }
}

/// A model of random blocks in several formats, and its twin with the float32 that they stand for.
class QuantizedModel {
 public:
  QuantizedModel() {
    replace(packed.embedding, plain.embedding, Quantization::q6_k);
    replace(packed.output_head.weights[0], plain.output_head.weights[0], Quantization::q8_0);
    for (std::size_t layer = 0; layer < packed.decoders.size(); ++layer) {
      const auto replace_all = [&](StoredLinear StoredDecoder::* linear,
                                   const std::vector<Quantization>& formats) {
        for (std::size_t index = 0; const Quantization format : formats) {
          replace((packed.decoders[layer].*linear).weights[index],
                  (plain.decoders[layer].*linear).weights[index], format);
          ++index;
        }
      };
      const Quantization varying = layer == 0 ? Quantization::q6_k : Quantization::q4_0;
      replace_all(&StoredDecoder::query_key_value, {Quantization::q4_0, Quantization::q4_0, varying});
      replace_all(&StoredDecoder::attention_output, {varying});
      replace_all(&StoredDecoder::gate_up, {Quantization::q8_0, varying});
      replace_all(&StoredDecoder::down, {varying});
      // The norms have the length of these biases.
      for (StoredDecoder* decoder : {&packed.decoders[layer], &plain.decoders[layer]}) {
        decoder->attention_output.biases = {decoder->attention_norm};
        decoder->down.biases = {decoder->mlp_norm};
      }
    }
  }

 private:
  void replace(StoredTensor& blocks, StoredTensor& floats, Quantization format) {
    const compute::BlockSize block = compute::block_size(format);
    std::vector<float> values(floats.size_bytes() / sizeof(float));
    std::vector<std::uint8_t> bytes(values.size() / block.weights * block.bytes);
    std::ranges::generate(bytes, [&] { return static_cast<std::uint8_t>(random_()); });
    const bool is_k = format == Quantization::q6_k;
    const Float16 scale(is_k ? 4e-5F : format == Quantization::q8_0 ? 1e-3F : 1e-2F);
    for (std::size_t at = is_k ? block.bytes - sizeof scale : 0; at < bytes.size(); at += block.bytes) {
      std::memcpy(&bytes[at], &scale, sizeof scale);
    }
    compute::dequantize(format, bytes, values);
    store(floats, std::as_bytes(std::span(values)));
    store(blocks, std::as_bytes(std::span(bytes)));
    blocks.type = DataType::uint8;
    blocks.quantization = format;
  }

  void store(StoredTensor& tensor, std::span<const std::byte> bytes) {
    const std::filesystem::path path = slow_.folder() / std::to_string(random_());
    test::write_file(path, {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
    tensor.file = std::make_shared<InputFile>(path);
    tensor.offset = 0;
    tensor.row_bytes = bytes.size() / tensor.rows;
  }

  std::mt19937 random_{1};
  test::SlowModel slow_{{.style = test::TinyModel::Style::qwen2,
                         .layers = 2,
                         .hidden_size = 256,
                         .intermediate_size = 512,
                         .heads = 16,
                         .kv_heads = 2,
                         .head_size = 32}};

 public:
  LlamaFiles packed{slow_.folder()};
  LlamaFiles plain = packed;
};

COLLECTIVES_TEST(TensorParallel, CutsQuantisedMatricesAnywhereAndAddsBiasesOnce, 3) {
  GroupCoordinator world = join_on_cpu();
  const QuantizedModel model;
  GenerationRequest request = mixed_request();
  request.max_tokens = 1;
  const Generated wanted = generate_on(lone_rank(), model.plain, request);
  for (const int ranks : {1, 2, 3}) {
    const std::optional<GroupCoordinator> group = first_ranks(world, ranks);
    if (!group) continue;
    const Generated made = generate_on(*group, model.packed, request, 1, {{.layers = {{2}}}});
    // The products round their inputs to 8 bits.
    if (world.is_first_rank()) {
      EXPECT_LT(largest_difference(made, wanted), 0.03) << ranks << " ranks";
    }
  }
}

TEST(KvCache, IsFloat16ByDefaultOnlyForAQuantisedModel) {
  const QuantizedModel model;
  const auto logits = [](const LlamaFiles& files, std::optional<DataType> type) {
    return generate_on(lone_rank(), files,
                       {.prompts = {{1, 2, 3}}, .max_tokens = 2, .returns_logits = true, .cache_type = type})
        .logits;
  };
  EXPECT_TRUE(logits(model.packed, {}) == logits(model.packed, DataType::float16));
  EXPECT_TRUE(logits(model.plain, {}) == logits(model.plain, DataType::float32));
  EXPECT_FALSE(logits(model.plain, {}) == logits(model.plain, DataType::float16));
}

TEST(TensorParallel, ReportsEachRankOfEachStage) {
  const test::SlowModel model(uneven_model(test::TinyModel::Style::llama));
  test::write_file(model.folder() / "chat_template.jinja",
                   "{% for m in messages %}{{ m.content }};{% endfor %}");
  const auto converse = [&](const Words& launcher, const Words& flags) {
    Process job(launcher + generate_command(model) + flags +
                    Words{"--device", "cpu", "--chat", "--max-tokens", "6", "--json"},
                "", "one\ntwo\n");
    EXPECT_EQ(job.wait(), 0) << job.err();
    return nlohmann::json::parse(job.out());
  };
  const nlohmann::json alone = converse({}, {});
  const Words launcher = {collectives_program(), "run", "-n", "4", "--"};
  for (const nlohmann::json& report : {converse({}, {"--stages", "2", "--tensor-parallel", "2"}),
                                       converse(launcher, {"--tensor-parallel", "2"})}) {
    EXPECT_EQ(report["sequences"].dump(), alone["sequences"].dump());
    ASSERT_EQ(report["stages"].size(), 2U);
    for (const nlohmann::json& stage : report["stages"]) {
      ASSERT_EQ(stage["ranks"].size(), 2U);
      const double first = stage["ranks"][0]["weight_bytes"];
      const double second = stage["ranks"][1]["weight_bytes"];
      EXPECT_EQ(stage["weight_bytes"], first + second);
      EXPECT_LT(std::max(first, second), 0.36 * alone["stages"][0]["weight_bytes"].get<double>());
    }
  }
}

}  // namespace
}  // namespace collectives::detail
