// Traces that other projects have published. docs/analyze.md says where they come from.
#include <cstdlib>

#include "planner/analyze/traces.h"

namespace collectives::detail {
namespace {

class PublicTrace : public ::testing::Test {
 protected:
  void SetUp() override {
    const char* data = std::getenv("COLLECTIVES_PUBLIC_DATA");
    if (data == nullptr)
      GTEST_SKIP() << "COLLECTIVES_PUBLIC_DATA does not name a folder with the public traces";
    folder_ = std::string(data) + "/traces/";
  }

  /// "4 BertLayer 780.3", in microseconds.
  std::string body(const std::string& file, const pipeline::AnalysisOptions& options = {}) {
    analysis_ = pipeline::analyze_traces({folder_ + file}, options);
    std::vector<std::string> parts;
    for (const pipeline::LayerCost& layer : analysis_.costs.layers) {
      if (layer.kind != pipeline::LayerKind::body) continue;
      parts.push_back(fmt::format("{} {} {:.1f}", layer.count, layer.name, layer.forward_time * 1000));
    }
    return fmt::format("{}", fmt::join(parts, "; "));
  }

  std::string folder_;
  pipeline::Analysis analysis_;
};

TEST_F(PublicTrace, TransformersOnAGpu) {
  EXPECT_EQ(body("qwen1.5-0.5b_h100.json.gz"), "24 Qwen2DecoderLayer 1319.8");
  EXPECT_EQ(body("qwen1.5-0.5b_h100.json.gz", {.clock = pipeline::TraceClock::host}),
            "24 Qwen2DecoderLayer 1290.9");
  expect_within(summary(analysis_), "; tail Qwen2RMSNorm 402.437");
  EXPECT_EQ(body("bert-small_h100.json.gz"), "4 BertLayer 58.3");
  EXPECT_EQ(body("bert-small_h100.json.gz", {.clock = pipeline::TraceClock::host}), "4 BertLayer 780.3");
  expect_note(analysis_, R"(Chose "BertEmbeddings" as the head)");
  expect_note(analysis_, R"(Chose "BertOnlyMLMHead" as the tail)");
}

TEST_F(PublicTrace, MindSpore) {
  EXPECT_EQ(body("msprof_0_2_3.json"), "5 Conv2d 103.8");
  expect_within(summary(analysis_), "tail Dense 552.97");
  EXPECT_EQ(body("mindspore_timeline_display_1.json.gz"), "5 DenseLayer 473.1");
  EXPECT_EQ(analysis_.steps, 11);
}

TEST_F(PublicTrace, WithoutLayers) {
  expect_within(refusal_of({folder_ + "hta_cpu_only_gloo.json.gz"}), "record again under");
  for (const char* file : {"hta_annotated_rank0.json.gz", "speedscope_no_closing_bracket.json"}) {
    expect_within(refusal_of({folder_ + file}), "name the layers with --layers\nLikely names:");
  }
  // Its kernels add up to 94374.5, but overlap on several streams.
  EXPECT_EQ(body("hta_annotated_rank0.json.gz", {.layers = {"## forward ##"}}), "1 ## forward ## 93104.5");
  EXPECT_EQ(body("speedscope_no_closing_bracket.json", {.layers = {"beta"}}), "1 beta 12.0");
}

}  // namespace
}  // namespace collectives::detail
