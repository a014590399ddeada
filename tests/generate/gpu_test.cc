#include "backends/gpu_report.h"
#include "cuda/runtime.h"
#include "generate/command.h"

namespace collectives::detail {
namespace {

struct GpuStages {
  const char* name;
  Words devices;
  const char* backend;
  /// Then the test's environment has the emulation, which is slow but never missing.
  bool is_emulated = false;
};

void PrintTo(const GpuStages& stages, std::ostream* out) { *out << stages.name; }

class GenerateOnGpu : public ::testing::TestWithParam<GpuStages> {
 protected:
  void SetUp() override;
};

void GenerateOnGpu::SetUp() {
  const GpuStages& stages = GetParam();
  if (load_cuda().cuda == nullptr) {
    ASSERT_FALSE(stages.is_emulated) << load_cuda().problem;
    GTEST_SKIP() << "This needs a real GPU: " << load_cuda().problem;
  }
  if (const std::string problem = gpu_report().nccl.problem;
      !problem.empty() && stages.backend == std::string("nccl")) {
    GTEST_SKIP() << "This needs NCCL: " << problem;
  }
}

/// The launcher and its command, up to the prompts.
Words gpu_command(const GpuStages& stages, const test::SlowModel& model) {
  std::string script =
      "export NCCL_SOCKET_IFNAME=lo COLLECTIVES_DEVICE_BACKEND=" + std::string(stages.backend);
  if (load_cuda().device_count < std::ssize(stages.devices)) {
    // NCCL lets ranks share a GPU if it takes them for separate hosts.
    script +=
        " NCCL_HOSTID=rank-$RANK NCCL_NET=Socket NCCL_IB_DISABLE=1 NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 "
        "NCCL_NVLS_ENABLE=0";
  }
  std::string devices;
  for (const std::string& device : stages.devices) devices += (devices.empty() ? "" : ",") + device;
  return under_launcher(static_cast<int>(stages.devices.size()), script) + generate_command(model) +
         Words{"--device", devices};
}

TEST_P(GenerateOnGpu, AgreesWithTheCpu) {
  const GpuStages& stages = GetParam();
  // The long prompt fills the context early, so the micro-batches change size.
  const std::size_t length = stages.is_emulated ? 8 : 530;
  const test::SlowModel model({.style = test::TinyModel::Style::qwen2,
                               .type = DataType::bfloat16,
                               .layers = 3,
                               .context_length = length + 2});
  std::string long_prompt;
  for (std::size_t at = 0; at < length; ++at) long_prompt += "qwxyzkvj"[at * at % 13 % 8];
  const std::string logits = model.folder() / "logits.npy";
  for (const char* temperature : {"0", "1"}) {
    const Words flags = Words{"--max-tokens",  stages.is_emulated ? "5" : "24",
                              "--temperature", temperature,
                              "--top-k",       "4",
                              "--prompt",      "hello",
                              long_prompt,     "a",
                              "12 the",        "é"};
    const Words plan = {"--plan", temperature == std::string("0") ? "even" : "auto"};
    const nlohmann::json report =
        json_from(gpu_command(stages, model) + flags + plan + Words{"--logits", logits});
    for (std::size_t stage = 0; stage < stages.devices.size(); ++stage) {
      EXPECT_TRUE(report["stages"][stage]["device"].get<std::string>().starts_with(stages.devices[stage]))
          << report;
    }
    EXPECT_LT(error_in_logits(model, report, logits), 1e-3);
    EXPECT_EQ(report["sequences"].dump(),
              json_from(generate_command(model) + flags + Words{"--device", "cpu"})["sequences"].dump());
  }
}

/// For what the layout of the stages has no bearing on.
class GenerateOnGpuOnce : public GenerateOnGpu {};

TEST_P(GenerateOnGpuOnce, RefusesGreedyLogitsThatAreNotFinite) {
  const test::SlowModel model({.tied_embeddings = false, .layers = 2});
  model.spoil("lm_head.weight");
  Process job(gpu_command(GetParam(), model) + Words{"--prompt", "a", "--max-tokens", "2"});
  EXPECT_EQ(job.wait(), 1);
  EXPECT_TRUE(has_text(job.err(), "of prompt 1 are not finite")) << job.err();
}

TEST_P(GenerateOnGpuOnce, RefusesAStageOfACpuAndAGpu) {
  const test::SlowModel model({.layers = 1});
  Process job(gpu_command(GetParam(), model) + Words{"--prompt", "a", "--tensor-parallel", "2"});
  EXPECT_EQ(job.wait(), 1);
  EXPECT_TRUE(has_text(job.err(), "rank 1: it computes on a GPU")) << job.err();
}

class GenerateOnGpuInParallel : public GenerateOnGpu {};

TEST_P(GenerateOnGpuInParallel, AgreesWithTheCpu) {
  const test::SlowModel model(
      {.style = test::TinyModel::Style::qwen2, .layers = 2, .heads = 9, .kv_heads = 3});
  const std::string logits = model.folder() / "logits.npy";
  const Words flags = {"--max-tokens", "3", "--prompt", "hello", "a"};
  const nlohmann::json report =
      json_from(gpu_command(GetParam(), model) + flags + Words{"--tensor-parallel", "2", "--logits", logits});
  EXPECT_TRUE(report["stages"][0]["ranks"][1]["device"].get<std::string>().starts_with("cuda")) << report;
  EXPECT_LT(error_in_logits(model, report, logits), 1e-3);
  EXPECT_EQ(report["sequences"].dump(),
            json_from(generate_command(model) + flags + Words{"--device", "cpu"})["sequences"].dump());
}

/// The emulated GPU is sure to be much slower than the CPU.
class GenerateOnGpuEmulation : public GenerateOnGpu {};

TEST_P(GenerateOnGpuEmulation, NamesASlowStageAndGivesItFewerLayers) {
  const test::SlowModel model({.layers = 4});
  const nlohmann::json report = json_from(gpu_command(GetParam(), model) +
                                          Words{"--prompt", "a", "b", "--max-tokens", "2", "--plan", "auto"});
  EXPECT_TRUE(report["stages"][1]["layers"] < 2 && has_text(report["notes"].dump(), "Stage 1 is")) << report;
}

INSTANTIATE_TEST_SUITE_P(Emulated, GenerateOnGpuOnce,
                         ::testing::Values(GpuStages{"mixed", {"cpu", "cuda"}, "auto", true}),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Emulated, GenerateOnGpuEmulation,
                         ::testing::Values(GpuStages{"mixed", {"cpu", "cuda"}, "auto", true}),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, GenerateOnGpuOnce,
                         ::testing::Values(GpuStages{"mixed", {"cpu", "cuda"}, "auto"}),
                         ::testing::PrintToStringParamName());

auto stage_layouts(bool is_emulated) {
  return ::testing::Values(GpuStages{"alone", {"cuda"}, "auto", is_emulated},
                           GpuStages{"nccl", {"cuda", "cuda", "cuda"}, "nccl", is_emulated},
                           GpuStages{"nccl_mixed", {"cpu", "cuda"}, "nccl", is_emulated},
                           GpuStages{"staged_mixed", {"cuda", "cuda", "cpu"}, "shm", is_emulated});
}

INSTANTIATE_TEST_SUITE_P(Emulated, GenerateOnGpu, stage_layouts(true), ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, GenerateOnGpu, stage_layouts(false), ::testing::PrintToStringParamName());

auto tensor_parallel_layouts(bool is_emulated) {
  return ::testing::Values(GpuStages{"nccl", {"cuda", "cuda", "cuda", "cuda"}, "nccl", is_emulated},
                           GpuStages{"staged_mixed", {"cuda", "cuda", "cpu", "cpu"}, "shm", is_emulated});
}

INSTANTIATE_TEST_SUITE_P(Emulated, GenerateOnGpuInParallel, tensor_parallel_layouts(true),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, GenerateOnGpuInParallel, tensor_parallel_layouts(false),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace collectives::detail
