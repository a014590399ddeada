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

class GenerateOnGpu : public ::testing::TestWithParam<GpuStages> {};

TEST_P(GenerateOnGpu, AgreesWithTheCpu) {
  const GpuStages& stages = GetParam();
  if (load_cuda().cuda == nullptr) {
    ASSERT_FALSE(stages.is_emulated) << load_cuda().problem;
    GTEST_SKIP() << "This needs a real GPU: " << load_cuda().problem;
  }
  if (const std::string problem = gpu_report().nccl.problem;
      !problem.empty() && stages.backend == std::string("nccl")) {
    GTEST_SKIP() << "This needs NCCL: " << problem;
  }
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
    const Words command = generate_command(model) + Words{"--max-tokens",  stages.is_emulated ? "5" : "24",
                                                          "--temperature", temperature,
                                                          "--top-k",       "4",
                                                          "--prompt",      "hello",
                                                          long_prompt,     "a",
                                                          "12 the",        "é"};
    const nlohmann::json report = json_from(under_launcher(static_cast<int>(stages.devices.size()), script) +
                                            command + Words{"--device", devices, "--logits", logits});
    for (std::size_t stage = 0; stage < stages.devices.size(); ++stage) {
      EXPECT_TRUE(report["stages"][stage]["device"].get<std::string>().starts_with(stages.devices[stage]))
          << report;
    }
    EXPECT_LT(error_in_logits(model, report, logits), 1e-3);
    EXPECT_EQ(report["sequences"].dump(), json_from(command + Words{"--device", "cpu"})["sequences"].dump());
  }
}

auto stage_layouts(bool is_emulated) {
  return ::testing::Values(GpuStages{"alone", {"cuda"}, "auto", is_emulated},
                           GpuStages{"nccl", {"cuda", "cuda", "cuda"}, "nccl", is_emulated},
                           GpuStages{"nccl_mixed", {"cpu", "cuda"}, "nccl", is_emulated},
                           GpuStages{"staged_mixed", {"cuda", "cuda", "cpu"}, "shm", is_emulated});
}

INSTANTIATE_TEST_SUITE_P(Emulated, GenerateOnGpu, stage_layouts(true), ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, GenerateOnGpu, stage_layouts(false), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace collectives::detail
