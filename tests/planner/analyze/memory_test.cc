// Cases that tests/python/torch_analyze_test.py cannot record with a real PyTorch on one CPU.
#include <algorithm>
#include <random>

#include "planner/analyze/traces.h"

namespace collectives::detail {
namespace {

constexpr std::int64_t mb = 1'000'000;

/// One step on a GPU. Each block has a matrix of 10 MB, keeps 3 MB besides its output of 1 MB, and needs 5 MB
/// for a moment. The engine has a thread of its own.
struct TrainingStep {
  void memory(double time, std::int64_t address, std::int64_t bytes, int type = 1) {
    trace.events.push_back(fmt::format(
        R"({{"ph":"i","name":"[memory]","pid":1,"tid":{},"ts":{},"args":{{"Total Allocated":{},"Bytes":{},)"
        R"("Addr":{},"Device Id":{},"Device Type":{}}}}})",
        trace.tid, time, held_before + bytes, bytes, address, type - 1, type));
  }

  void forward(int block) {
    const double start = 100 * block;
    trace.module(fmt::format("Block_{}", block), start, 90);
    trace.add("aten::linear", start + 1, 80, "cpu_op",
              fmt::format(R"("Sequence number":{}{})", block, shapes));
    memory(start + 10, 1, 5 * mb);
    memory(start + 20, 100 + block, kept);
    memory(start + 30, 200 + block, mb);
    memory(start + 40, 1, -5 * mb);
  }

  void backward(int block) {
    const double start = 2000 - 100 * block;
    trace.node(start, 50, block);
    memory(start + 10, 300 + block, 10 * mb);
    memory(start + 20, 100 + block, -kept);
    memory(start + 30, 200 + block, -mb);
    trace.op("autograd::engine::evaluate_function: torch::autograd::AccumulateGrad", start + 60, 10);
  }

  TestTrace write() {
    for (int block = 0; block < 3; ++block) forward(block);
    trace.tid = 2;
    for (int block = frozen; block < 3; ++block) backward(block);
    trace.tid = 1;
    if (!optimizer.empty())
      trace.add(fmt::format("Optimizer.step#{0}.step", optimizer), 3000, 100, "user_annotation");
    return trace;
  }

  std::string optimizer = "Adam";
  /// How many of the first blocks get no gradient.
  int frozen = 0;
  std::string shapes{};
  std::int64_t kept = 3 * mb;
  std::int64_t held_before = 0;
  TestTrace trace{};
};

/// "3 x 40/4/1": layers, and MB of parameters, of activations, and of those under recompute.
std::string memory_of(const pipeline::Analysis& analysis) {
  const auto figure = [](std::optional<double> value) { return value ? fmt::format("{:g}", *value) : "-"; };
  std::vector<std::string> runs;
  runs.reserve(analysis.costs.layers.size());
  for (const pipeline::LayerCost& layer : analysis.costs.layers) {
    runs.push_back(fmt::format(
        "{} x {}/{}/{}", layer.count, figure(layer.parameter_memory), figure(layer.activation_memory),
        layer.recompute.empty() ? "-" : figure(layer.recompute.begin()->second.activation_memory)));
  }
  return fmt::format("{}", fmt::join(runs, "; "));
}

pipeline::Analysis analyze_step(TrainingStep step) { return analyze_texts({step.write().text()}); }

TEST(TraceMemory, CountsTheLayersDeviceInAnyOrderOfEvents) {
  TrainingStep step;
  step.memory(15, 100, 700 * mb, 0);
  TestTrace trace = step.write();
  std::ranges::shuffle(trace.events, std::mt19937(5));
  const auto analysis = analyze_texts({trace.text()});
  EXPECT_EQ(memory_of(analysis), "3 x 40/4/1");
  const pipeline::LayerCost& blocks = analysis.costs.layers[0];
  EXPECT_EQ(blocks.output_bytes, mb);
  EXPECT_DOUBLE_EQ(blocks.recompute.at(pipeline::Recompute::full).backward_time, 0.15);
  EXPECT_EQ(analysis.costs.working_memory, 10);
  expect_note(analysis, "2 times the gradients, which is assumed");
}

TEST(TraceMemory, ReportsWhatTheDeviceHoldsBesidesTheLayers) {
  // The layers' weights and state are 90 MB of it.
  EXPECT_EQ(analyze_step({.held_before = 590 * mb}).costs.working_memory, 500);
}

TEST(TraceMemory, GivesNoneWithoutEventsOfTheDevice) {
  TrainingStep step;
  step.trace.module("Block_0", 0, 90);
  step.trace.module("Block_1", 100, 90);
  step.trace.launch(10, 20);
  const auto plain = analyze_texts({step.trace.text()});
  EXPECT_EQ(pipeline::to_json(plain.costs).find("memory"), std::string::npos);
  step.memory(15, 1, mb, 0);
  const auto analysis = analyze_texts({step.trace.text()});
  EXPECT_EQ(memory_of(analysis), "2 x -/-/-");
  expect_note(analysis, "no allocation by the layers on the device");
}

TEST(TraceMemory, LeavesOutParametersWhoseStateIsUnknown) {
  for (const auto& [optimizer, advice] :
       {std::pair("", "Record optimizer.step() too"), std::pair("Lion", "Record from its first step")}) {
    const auto analysis = analyze_step({.optimizer = optimizer});
    EXPECT_EQ(memory_of(analysis), "3 x -/4/1");
    expect_note(analysis, advice);
  }
  TrainingStep first{.optimizer = "Lion"};
  first.memory(3010, 7, 15 * mb);
  EXPECT_EQ(memory_of(analyze_step(first)), "3 x 25/4/1");

  TrainingStep sharded;
  sharded.trace.add("FSDP::all_gather", 95, 1, "user_annotation");
  const auto analysis = analyze_texts({sharded.write().text()}, {.layers = {"Block"}});
  EXPECT_EQ(memory_of(analysis), "3 x -/4/1");
  expect_note(analysis, "FSDP hides");
}

TEST(TraceMemory, TakesFrozenWeightsFromShapesThatMakeSense) {
  const auto with_weight = [](std::string_view type, std::string_view dimensions) {
    return memory_of(analyze_step(
        {.frozen = 1,
         .shapes = fmt::format(R"(,"Input type": [ "float", "{}", "" ] ,"Input Dims": [[9, 9], {},[ ]] )",
                               type, dimensions)}));
  };
  EXPECT_EQ(with_weight("c10::BFloat16", "[1000.0,\n 5000]"), "1 x 10/4/1; 2 x 40/4/1");
  for (const char* dimensions : {"[-1, 5]", "[9999999999, 9999999999]", "[[2]]", "7", R"(["s0"])"})
    EXPECT_EQ(with_weight("float", dimensions), "1 x -/4/1; 2 x 40/4/1") << dimensions;
  EXPECT_EQ(with_weight("TensorList", "[5]"), "1 x -/4/1; 2 x 40/4/1");
  expect_note(analyze_step({.frozen = 1}), "Record with record_shapes=True");
}

TEST(TraceMemory, WarnsOfGradientBuckets) {
  TrainingStep step;
  step.trace.add("DistributedDataParallel.forward", 0, 400, "user_annotation");
  expect_note(analyze_step(step), "keeps a second copy of the gradients");
}

TEST(TraceMemory, TakesTheLargestOfReplicas) {
  const std::string small = TrainingStep{}.write().text(0);
  const std::string large = TrainingStep{.kept = 8 * mb}.write().text(1);
  EXPECT_EQ(memory_of(analyze_texts({small, large})), "3 x 40/9/1");
}

TEST(TraceMemory, GivesLayersOutsideTheTraceTheLargestFigures) {
  TrainingStep step;
  step.memory(25, 8, 6 * mb);
  const Scratch folder;
  folder.write("trace.json", step.write().text());
  folder.write("model_layers.json", R"({"auto_partition_layer": {"Block": 10}})");
  EXPECT_EQ(memory_of(pipeline::analyze_traces({folder.path()})), "1 x 40/10/1; 9 x 40/10/1");
}

TEST(TraceMemory, OneUnreadableEventCostsTheMemoryButNotTheTimes) {
  const std::string text = TrainingStep{}.write().text();
  for (const auto& [good, bad] :
       {std::pair(R"("Bytes":3000000)", R"("Bytes":"many")"),
        std::pair(R"("Bytes":3000000)", R"("Bytes":9e99)"), std::pair(R"("Addr":100,)", ""),
        std::pair(R"("Device Type":1)", R"("Device Type":-4)"), std::pair(R"("ts":20,)", R"("ts":null,)")}) {
    const auto analysis =
        analyze_texts({std::string(text).replace(text.find(good), std::string_view(good).size(), bad)});
    EXPECT_EQ(memory_of(analysis), "3 x -/-/-") << bad;
    expect_costs(analysis, "body Block 90/60 90/60 90/60");
    expect_note(analysis, R"(because 1 of its "[memory]" events)");
  }
}

}  // namespace
}  // namespace collectives::detail
