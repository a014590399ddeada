#include <algorithm>

#include "planner/analyze/traces.h"

namespace collectives::detail {
namespace {

/// Marks every 1000 microseconds from 0, each followed by another MatMul. Further events go to the scope
/// process.
TestTrace marked_trace(int marks) {
  TestTrace trace{.pid = 3};
  for (int mark = 0; mark < marks; ++mark) {
    trace.add("MatMul-op7", mark * 1000, 1);
    trace.add("MatMul-op77", mark * 1000 + 500, 1);
  }
  trace.events.emplace_back(R"({"ph":"M","name":"process_name","pid":5,"args":{"name":"Scope Layer"}})");
  trace.pid = 5;
  return trace;
}

void add_scope(TestTrace& trace, int depth, std::string_view name, double start, double duration) {
  trace.tid = depth;
  trace.add(name, start, duration);
}

TEST(ScopeLayerTrace, DividesTheWindowAmongStepsAndMicroBatches) {
  TestTrace trace = marked_trace(4);
  add_scope(trace, 0, "Default", 1000, 1000);
  add_scope(trace, 1, "Head", 1000, 90);
  add_scope(trace, 1, "0-Body", 1100, 800);
  add_scope(trace, 0, "Default", 2000, 1000);
  add_scope(trace, 1, "Head", 2000, 100);
  add_scope(trace, 1, "0-Body", 2100, 200);
  add_scope(trace, 1, "1-Body", 2300, 300);
  add_scope(trace, 1, "Tail", 2600, 100);
  const auto analysis = analyze_texts(
      {trace.text()}, {.layers = {"Body"}, .head = {"Head"}, .tail = {"Tail"}, .micro_batches = 2});
  expect_costs(analysis, "head Head 50; body Body 100 150; tail Tail 50");
  EXPECT_DOUBLE_EQ(analysis.costs.layers[1].forward_time, 0.125);
  expect_costs(analyze_texts({trace.text()}, {.micro_batches = 2}), summary(analysis));
  expect_refusal(trace.text(), "on the device only", {.clock = pipeline::TraceClock::host});
}

TEST(ScopeLayerTrace, ChoosesTheWindowByTheNumberOfMarks) {
  // Step s takes 100 + 10 s. One mark means all six steps as one.
  for (const auto& [marks, time] : {std::pair(1, 750), {2, 100}, {3, 110}, {4, 120}, {6, 130}}) {
    TestTrace trace = marked_trace(marks);
    for (int step = 0; step < 6; ++step) {
      add_scope(trace, 0, "Default", step * 1000, 500);
      add_scope(trace, 1, "0-X", step * 1000 + 10, 100 + 10 * step);
    }
    expect_costs(analyze_texts({trace.text()}, {.layers = {"X"}, .micro_batches = 1}),
                 fmt::format("body X {}", time));
  }
}

TEST(ScopeLayerTrace, TakesTheDevicesMarksInAnyOrderOfEvents) {
  TestTrace trace = marked_trace(4);
  trace.events.emplace_back(R"({"ph":"M","name":"process_name","pid":3,"args":{"name":"Ascend Hardware"}})");
  for (int step = 0; step < 4; ++step) {
    add_scope(trace, 0, "Default", step * 1000, 500);
    add_scope(trace, 1, "0-X", step * 1000 + 10, 100 + 10 * step);
  }
  trace.pid = 9;
  for (int step = 0; step < 4; ++step) trace.add("Launch::MatMul-op7", step * 1000 - 900, 1);
  for (int round = 0; round < 2; ++round) {
    expect_costs(analyze_texts({trace.text()}, {.layers = {"X"}}), "body X 120");
    std::ranges::reverse(trace.events);
  }
}

TEST(ScopeLayerTrace, MeasuresTheLayerThatHoldsTheMarks) {
  TestTrace trace = marked_trace(4);
  for (int step = 0; step < 4; ++step) {
    add_scope(trace, 0, "Default", step * 1000 - 50, 500);
    add_scope(trace, 1, "0-X", step * 1000 - 50, 100);
    add_scope(trace, 1, "1-X", step * 1000 + 50, 100);
  }
  expect_costs(analyze_texts({trace.text()}), "body X 100 100");
  expect_costs(analyze_texts({trace.text()}, {.micro_batches = 1}), "body X 100 100");
  add_scope(trace, 1, "2-X", 200, 100);
  expect_note(analyze_texts({trace.text()}), R"("2-X" has no whole forward pass)");
}

TEST(ScopeLayerTrace, CountsOnlyWholeOutermostForwardSpans) {
  TestTrace trace = marked_trace(2);
  add_scope(trace, 0, "Default", 0, 400);
  add_scope(trace, 1, "1-X", 0, 100);
  add_scope(trace, 2, "attention_norm-Norm", 0, 100);
  add_scope(trace, 1, "11-X", 100, 200);
  add_scope(trace, 1, "norm_out-Norm", 300, 20);
  add_scope(trace, 1, "1-X", 390, 20);
  add_scope(trace, 0, "recompute_Default", 420, 70);
  add_scope(trace, 1, "11-X", 420, 70);
  add_scope(trace, 0, "Gradients", 500, 400);
  add_scope(trace, 1, "Default", 500, 400);
  add_scope(trace, 2, "11-X", 500, 250);
  add_scope(trace, 2, "1-X", 750, 150);
  add_scope(trace, 0, "Default", 900, 400);
  add_scope(trace, 1, "1-X", 950, 100);
  const auto analysis = analyze_texts({trace.text()}, {.layers = {"X"}, .tail = {"Norm"}});
  expect_costs(analysis, "body X 100/150 200/250; tail Norm 20");
  expect_note(analysis, "Is a rank missing?");
  expect_costs(analyze_texts({trace.text()}, {.layers = {"1-X"}, .tail = {"norm_out"}}),
               "body 1-X 100/150; tail norm_out 20");
}

TEST(ScopeLayerTrace, AveragesRanksOfOneStageAndJoinsTheOthers) {
  const auto rank = [](const char* layer, double time) {
    TestTrace trace = marked_trace(2);
    trace.events.back() = R"({"ph":"M","name":"Scope Layer","pid":5})";
    add_scope(trace, 0, "Default", 0, 900);
    add_scope(trace, 1, layer, 0, time);
    return "[" + trace.list() + "]";
  };
  expect_costs(analyze_texts({rank("1-X", 500), rank("0-X", 100), rank("0-X", 200)}, {.layers = {"X"}}),
               "body X 150 500");
}

TEST(ScopePathTrace, SumsOperatorsByScope) {
  TestTrace trace;
  for (int step = 0; step < 2; ++step) {
    trace.add(fmt::format("Iteration {}", step), step * 1000, 900);
    int start = step * 1000;
    const auto add = [&](const std::string& prefix, const std::string& path, double time) {
      const std::string full = fmt::format("{}Default/network-TrainOneStepCell/{}", prefix, path);
      step == 0 ? trace.add(full, start += 50, time)
                : trace.add("Op-op1", start += 50, time, "", fmt::format(R"("fullname":"{}")", full));
    };
    add("", "layers-CellList/1-Cell/Cast-op9", 2);
    add("", "embed-Embedding/Gather-op1", 4);
    add("", "layers-CellList/0-Cell/norm-Norm/Mul-op2", 6);
    add("", "layers-CellList/0-Cell/MatMul-op3", 14 + 4 * step);
    add("", "layers-CellList/1-Cell/MatMul-op4", 38);
    add("", "norm-Norm/Mul-op5", 8);
    add("recompute_", "layers-CellList/1-Cell/MatMul-op6", 38);
    add("Gradients/", "layers-CellList/1-Cell/gradMatMul/MatMul-op7", 48);
    add("Gradients/", "layers-CellList/0-Cell/gradMatMul/MatMul-op8", 44);
    add("", "optimizer-Adam/norm-Norm/Mul-op10", 30);
  }
  expect_costs(analyze_texts({trace.text()}), "head Embedding 4; body Cell 22/44 40/48; tail Norm 8");
  // The optimizer and the recomputed operator, 68 of 234 microseconds.
  EXPECT_EQ(analyze_texts({trace.text()}).left_out, 0.291);
  expect_costs(analyze_texts({trace.text()}, {.micro_batches = 2}),
               "head Embedding 2; body Cell 11/22 20/24; tail Norm 4");
}

}  // namespace
}  // namespace collectives::detail
