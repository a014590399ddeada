// What can only go wrong once the components are separate shared libraries.
#include <collectives/checkpoint.h>
#include <collectives/compute.h>
#include <collectives/conformance.h>
#include <collectives/pipeline.h>
#include <sys/wait.h>
#include <unistd.h>

namespace {

namespace pipeline = collectives::pipeline;

class Doubler : public pipeline::Layer {
  void forward(const pipeline::Context& /*context*/, const pipeline::Tensors& inputs,
               pipeline::Tensors& outputs) override {
    for (float& value : inputs.values<float>(0)) value *= 2;
    outputs.add(inputs[0]);
  }
};

pipeline::Pipeline two_doublers(const collectives::GroupCoordinator& world) {
  const pipeline::LayerSpec layer{"double", [](const auto&) { return std::make_unique<Doubler>(); }};
  return {world, {layer, layer}, {.layers = {{1}, {1}}}};
}

void expect_refused_in_child(const std::function<void()>& call) {
  const pid_t child = ::fork();
  if (child == 0) {
    try {
      call();
    } catch (const collectives::Error& error) {
      ::_exit(std::string_view(error.what()).find("fork") == std::string_view::npos ? 2 : 0);
    }
    ::_exit(1);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Installed, ErrorsOfEachLibraryHaveOneType) {
  EXPECT_THROW(collectives::compute::ComputeDevice("abacus"), collectives::Error);
  EXPECT_THROW(pipeline::parse_schedule("sideways"), collectives::Error);
}

TEST(Installed, ComputeRunsItsKernels) {
  collectives::compute::ComputeDevice device("cpu", {.threads = 2});
  const std::vector<float> logits{1, 5, 2};
  std::vector<std::int32_t> best(1);
  device.arg_max({logits, 1, 3}, best);
  EXPECT_EQ(best[0], 1);
}

COLLECTIVES_TEST(Installed, APipelineRunsOnTheCoresGroups, 2) {
  auto world = collectives::init({.device = collectives::Device::cpu()});
  pipeline::Pipeline stages = two_doublers(world);
  std::vector<float> input{3};
  std::vector<pipeline::MicroBatch> batch(1);
  batch[0].inputs.add(input);
  const auto results = stages.run(batch);
  if (world.rank() == 0) {
    EXPECT_EQ(results[0].values<float>(0)[0], 12);
  }
}

COLLECTIVES_TEST(Installed, APipelineKnowsAForkedChild, 2) {
  auto world = collectives::init({.device = collectives::Device::cpu()});
  pipeline::Pipeline stages = two_doublers(world);
  expect_refused_in_child([&] { stages.gather_statistics(); });
  EXPECT_EQ(stages.gather_statistics().size(), 2U);
}

COLLECTIVES_TEST(Installed, ACheckpointerKnowsAForkedChild, 2) {
  auto world = collectives::init({.device = collectives::Device::cpu()});
  collectives::checkpoint::Checkpointer checkpointer(world);
  const std::vector<float> weights{1, 2};
  checkpointer.save(1, {{"weights", weights}});
  expect_refused_in_child([&] { checkpointer.wait(); });
  EXPECT_EQ(checkpointer.restore(world).value().own.version(), 1U);
}

collectives::GroupOptions on_shared_memory() { return {.cpu_backend = collectives::BackendKind::shm}; }

// The example in examples/own_backend runs the suite on several ranks.
COLLECTIVES_CONFORMANCE_SUITE(Shm, on_shared_memory, {1});

TEST(Installed, TheConformanceSuiteIsListedAndCannotGrowLater) {
  const testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  int listed = 0;
  for (int index = 0; index < tests.total_test_suite_count(); ++index) {
    listed += std::string_view(tests.GetTestSuite(index)->name()).starts_with("Backend/") ? 1 : 0;
  }
  EXPECT_EQ(listed, 2);
  EXPECT_THROW(collectives::testing::add_conformance_tests("Late", on_shared_memory), collectives::Error);
}

}  // namespace
