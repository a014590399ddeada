// What belongs to one micro-batch's pass through a model: work outside its modules, and shared layers.
#include <algorithm>

#include "planner/analyze/traces.h"

namespace collectives::detail {
namespace {

/// A training step of 1000 microseconds of computing. The mask, a residual and the loss are in no module of
/// their own.
TestTrace step_with_functions(bool model_has_loss, bool on_device) {
  TestTrace trace;
  int sequence = 0;
  const auto compute = [&](const char* name, int start, int time) {
    trace.op(name, start, on_device ? 3 : time, ++sequence);
    trace.op("aten::empty", start + 1, 1);
    if (on_device) trace.launch(start + 1, time);
  };
  const auto differentiate = [&](int start, int time, int of) {
    trace.node(start, time, of);
    if (on_device) trace.launch(start + 1, time);
  };
  trace.add("ProfilerStep#0", 0, 5000, "user_annotation");
  compute("aten::stack", 10, 20);
  trace.module("Net_0", 100, model_has_loss ? 600 : 350);
  compute("aten::tril", 110, 10);
  for (const int block : {0, 1}) {
    trace.module(fmt::format("Block_{}", block), 150 + 150 * block, 100);
    compute("aten::mm", 150 + 150 * block, 100);
    if (block == 0) compute("aten::add", 260, 5);
  }
  compute("aten::cross_entropy_loss", 500, 80);
  differentiate(1000, 160, 6);
  differentiate(1200, 200, 5);
  differentiate(1400, 5, 4);
  differentiate(1500, 200, 3);
  compute("aten::addcdiv_", 2000, 120);
  return trace;
}

TEST(WorkOutsideModules, GoesToALayerOrIsShownAsLeftOut) {
  for (const bool model_has_loss : {true, false}) {
    for (const bool on_device : {false, true}) {
      const auto analysis = analyze_texts({step_with_functions(model_has_loss, on_device).text()});
      expect_costs(analysis,
                   "head other operators before the layers 10/0; body Block 105/205 100/200; "
                   "tail other operators after the layers 80/160");
      expect_note(analysis, "Left out 14.0% of a step's computing");
      expect_within(analysis.costs.analysis, R"("left_out":0.14)");
    }
  }
}

TEST(WorkOutsideModules, OfAMiddleStageIsNoPartOfTheTail) {
  const auto stage = [](int rank) {
    TestTrace trace;
    trace.module("Stage_0", 0, 1000);
    if (rank == 0) trace.module("Embedding_0", 1, 10);
    trace.module("Block_0", 100, 100);
    trace.op("aten::clone", 300, rank == 0 ? 4 : 80);
    return trace.text(rank);
  };
  expect_costs(analyze_texts({stage(0), stage(1)}),
               "head Embedding 10; body Block 104 100; tail other operators after the layers 80");
}

TEST(WorkOutsideModules, IsShownInATraceOfAnnotationsAlone) {
  TestTrace trace;
  trace.add("forward", 0, 500);
  trace.add("layer_0", 0, 100);
  trace.add("layer_1", 100, 200);
  trace.add("criterion", 300, 100);
  expect_note(analyze_texts({trace.text()}), "Left out 25.0%");
}

TEST(BackwardTime, IsZeroForAFrozenLayerAndCountsOnceUnderAnAnnotation) {
  TestTrace trace;
  for (const int layer : {0, 1, 2}) {
    trace.add(fmt::format("layer_{}", layer), 100 * layer, 100);
    trace.op("aten::mm", 100 * layer + 1, 90, layer);
  }
  trace.add("layer_2.backward", 1000, 210);
  trace.node(1005, 200, 2);
  trace.node(1300, 200, 1);
  expect_costs(analyze_texts({trace.text()}), "body layer 100/0 100/200 100/210");
}

TEST(LossModule, CountsOnceAlthoughEachStepMakesANewOne) {
  for (const bool marks_steps : {true, false}) {
    TestTrace trace;
    for (const int step : {0, 1}) {
      if (marks_steps) trace.add("step", 1000 * step, 900);
      trace.module("Block_0", 1000 * step, 100);
      trace.module(fmt::format("CrossEntropyLoss_{}", step), 1000 * step + 200, 50);
    }
    expect_costs(analyze_texts({trace.text()}), "body Block 100; tail CrossEntropyLoss 50");
    expect_costs(analyze_texts({trace.text()}, {.micro_batches = 1}),
                 "body Block 100; tail CrossEntropyLoss 50");
  }
}

/// Calls of 10, 11 and so on, in which "(" and ")" enclose a call of the module after the bracket.
std::string step_of_calls(const std::vector<std::string>& calls, int passes = 1) {
  TestTrace trace;
  trace.add("ProfilerStep#0", 0, 1e5, "user_annotation");
  std::vector<std::pair<std::string, int>> open;
  for (int pass = 0, now = 0; pass < passes; ++pass) {
    for (int time = 10; const std::string& call : calls) {
      now += 100;
      if (call[0] == '(') {
        open.emplace_back(call.substr(1), now);
      } else if (call == ")") {
        trace.module(open.back().first, open.back().second, now - open.back().second);
        open.pop_back();
      } else {
        trace.module(call, now, time++);
      }
    }
  }
  return trace.text();
}

TEST(SharedBlock, IsALayerForEachCall) {
  const std::string wanted = "head Embedding 10; body Block 11 12 13; tail Head 14";
  for (const std::vector<std::string>& calls :
       {std::vector<std::string>{"(Net_0", "Embedding_0", "Block_0", "Block_0", "Block_0", "Head_0", ")"},
        {"Embedding_0", "Block_0", "Block_0", "Block_0", "Head_0"},
        {"(Net_0", "Embedding_0", "Block_0", "Block_1", "Block_0", "Head_0", ")"},
        {"(Net_0", "Embedding_0", "(Group_0", "Block_0", ")", "(Group_0", "Block_0", ")", "(Group_0",
         "Block_0", ")", "Head_0", ")"}}) {
    for (const int passes : {1, 2}) {
      const auto analysis = analyze_texts({step_of_calls(calls, passes)}, {.layers = {"Block"}});
      expect_costs(analysis, wanted);
      EXPECT_EQ(analysis.micro_batches, passes);
      expect_costs(
          analyze_texts({step_of_calls(calls, passes)}, {.layers = {"Block"}, .micro_batches = passes}),
          wanted);
    }
  }
  expect_costs(analyze_texts({step_of_calls({"(Net_0", "Block_0", "Block_0", ")"}, 3)}), "body Block 10 11");
  expect_costs(
      analyze_texts({step_of_calls({"(Net_0", "Embedding_0", "Cell_0", "Norm_0", "Cell_0", "Norm_0", ")"})}),
      "head Embedding 10; body Cell 23 13; tail Norm 14");
}

TEST(SharedBlock, IsNotMistakenForMicroBatches) {
  const auto micro_batches = [](const std::vector<std::string>& calls,
                                const pipeline::AnalysisOptions& options = {}) {
    const auto analysis = analyze_texts({step_of_calls(calls)}, options);
    return fmt::format("{} of {}", analysis.micro_batches,
                       std::ranges::find(analysis.costs.layers, "Block", &pipeline::LayerCost::name)->count);
  };
  EXPECT_EQ(micro_batches({"Block_0", "Block_0", "Metric_0"}), "2 of 1");
  EXPECT_EQ(micro_batches({"(Loop_0", "(Net_0", "Block_0", ")", "(Net_0", "Block_0", ")", ")"}), "2 of 1");
  EXPECT_EQ(micro_batches({"(Loop_0", "Embedding_0", "Block_0", "Embedding_0", "Block_0", ")"}), "2 of 1");
  EXPECT_EQ(micro_batches({"(Loop_0", "Embedding_0", "Embedding_0", "Block_0", "Block_0", ")"}), "2 of 1");
  EXPECT_EQ(micro_batches({"(Loop_0", "Block_0", "Block_0", ")"}, {.micro_batches = 2}), "2 of 1");
}

TEST(SharedBlock, GetsTheBackwardTimeOfEachCallUnderACheckpoint) {
  TestTrace trace;
  trace.module("Net_0", 0, 500);
  for (const int call : {0, 1}) {
    trace.op("CheckpointFunction", 10 + 200 * call, 110, call);
    trace.module("Block_0", 15 + 200 * call, 100);
  }
  trace.tid = 2;
  for (const int call : {1, 0}) {
    const int start = 2000 - 1000 * call;
    trace.node(start, 900, call);
    trace.module("Block_0", start + 10, 100);
    trace.op("aten::mm", start + 20, 10, 8 - call);
    trace.node(start + 200, 200 + 100 * call, 8 - call);
  }
  expect_costs(analyze_texts({trace.text()}), "body Block 100/200 100/300");
}

}  // namespace
}  // namespace collectives::detail
