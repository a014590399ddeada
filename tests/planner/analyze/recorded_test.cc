#include "planner/analyze/traces.h"

namespace collectives::detail {
namespace {

struct StageTrace {
  void add(std::string_view category, std::string_view name, double time, const std::string& more) {
    trace.pid = stage;
    trace.add(
        name, 0, time, category,
        fmt::format(R"("stage":{},"step":{},"micro_batch":{},"chunk":0,{})", stage, step, micro_batch, more));
  }
  void layer(std::string_view category, int index, double time) {
    const char* kind = index == 0 ? "head" : index == 5 ? "tail" : "body";
    add(category, fmt::format("my {}", kind), time, fmt::format(R"("layer":{},"kind":"{}")", index, kind));
  }

  int stage = 0;
  int step = 0;
  int micro_batch = 0;
  TestTrace trace{};
};

/// Three layers of six. The first `prompts` steps carry 96 rows and the others one.
StageTrace generation(int stage, int prompts, int steps, double time = 10) {
  StageTrace out{stage};
  for (out.step = 0; out.step < steps; ++out.step) {
    const int rows = out.step < prompts ? 96 : 1;
    for (int index = 3 * stage; index < 3 * stage + 3; ++index)
      out.layer("forward", index, rows > 1 ? 1.5 * time : time);
    out.add("transfer", stage == 0 ? "send activations" : "recv activations", 1,
            fmt::format(R"("bytes":{})", rows * 64));
    out.add("transfer", stage == 0 ? "recv result" : "send result", 1, R"("bytes":4)");
  }
  return out;
}

TEST(PipelineTrace, MeasuresTheMostCommonSizeAndItsBytes) {
  const auto analysis =
      analyze_texts({generation(1, 4, 12).trace.text(1), generation(0, 4, 12).trace.text(0)});
  expect_costs(analysis, "head my head 10; body my body 10 10 10 10; tail my tail 10");
  expect_note(analysis, "the 8 of 12");
  EXPECT_EQ(analysis.costs.name, "");
  EXPECT_EQ(
      fmt::format("{} {} {}", analysis.steps, analysis.warm_up_steps, analysis.costs.layers[1].output_bytes),
      "6 2 64");
  EXPECT_TRUE(analysis.costs.stage_speeds.empty());
  expect_note(analyze_texts({generation(1, 0, 3).trace.text()}), "3 of them are in no trace");
  expect_note(analyze_texts({generation(0, 0, 3).trace.text()}), "Stage 0 sends to a later stage");
  expect_refusal(generation(0, 0, 3).trace.text(), "Likely names:\n  \"my body\"", {.layers = {"body"}});
}

TEST(PipelineTrace, AddsTheWeightsPassToTheBackwardTimeAndGivesItsShare) {
  const auto analyze = [](bool splits) {
    StageTrace out;
    for (const int index : {0, 1}) out.layer("forward", index, 10);
    for (const int index : {1, 0}) out.layer("backward", index, 30);
    if (splits) out.layer("backward_weights", 1, 10);
    return analyze_texts({out.trace.text()}).costs.layers;
  };
  const auto layers = analyze(true);
  EXPECT_DOUBLE_EQ(layers.at(1).backward_time.value_or(0), 4 * layers.at(1).forward_time);
  EXPECT_DOUBLE_EQ(layers.at(1).backward_weights_share, 0.25);
  EXPECT_EQ(layers.at(0).backward_weights_share, 0);
  EXPECT_EQ(analyze(false).at(1).backward_weights_share, 0.5);
}

TEST(PipelineTrace, TellsASlowStageFromSlowLayersAlsoInOneFile) {
  TestTrace both = generation(0, 0, 3).trace;
  for (const std::string& event : generation(1, 0, 3, 20).trace.events) both.events.push_back(event);
  const auto analysis = analyze_texts({both.text()});
  expect_costs(analysis, "head my head 10; body my body 10 10 10 10; tail my tail 10");
  EXPECT_EQ(analysis.costs.stage_speeds, (std::vector{1.0, 0.5}));
}

TEST(PipelineTrace, CountsTheStallsOfAStageThatSharesItsCoreButNotARareOne) {
  // Stage 1 stands still for 20 times a layer's length, once in `period` of its layer 3's calls.
  const auto analyze = [](int period, bool shows_sizes = true) {
    StageTrace out{1};
    for (out.step = 0; out.step < 42; ++out.step) {
      const bool stalls = out.step % period == 2;
      out.layer("forward", 3, stalls ? 210 : 10);
      out.layer("forward", 4, 10);
      out.layer("forward", 5, 30);
      if (shows_sizes) out.add("transfer", "recv activations", 1, R"("bytes":64)");
    }
    return analyze_texts({generation(0, 0, 42).trace.text(0), out.trace.text(1)});
  };
  const auto shared = analyze(5);
  ASSERT_EQ(shared.costs.stage_speeds.size(), 2);
  EXPECT_NEAR(shared.costs.stage_speeds[1], 1. / 3, 1e-9);
  expect_costs(shared, "head my head 10; body my body 10 10 10 10; tail my tail 10");
  expect_note(shared, "Stalls took 47% of stage 1's time");
  EXPECT_EQ(shared.outliers, 0);

  // A few stalls may pass, and calls of unknown sizes may be prompts.
  for (const auto& [analysis, outliers] :
       {std::pair(analyze(100), 1), {analyze(10), 4}, {analyze(5, false), 8}}) {
    EXPECT_TRUE(analysis.costs.stage_speeds.empty());
    expect_costs(analysis, "head my head 10; body my body 10 10 10 10; tail my tail 30");
    EXPECT_EQ(analysis.outliers, outliers);
  }
}

TEST(PipelineTrace, FindsASlowStageAlthoughAFewLayersStandOut) {
  const auto speeds = [](const std::vector<double>& times) {
    StageTrace out;
    for (int index = 0; index < std::ssize(times); ++index) {
      out.stage = 2 * index / static_cast<int>(times.size());
      out.add("forward", "decoder", times[index], fmt::format(R"("layer":{},"kind":"body")", index));
    }
    return analyze_texts({out.trace.text()}).costs.stage_speeds;
  };
  for (std::size_t odd = 0; odd < 10; ++odd) {
    for (const double factor : {0.5, 2.0}) {
      std::vector<double> times = {10, 10, 10, 10, 10, 40, 40, 40, 40, 40};
      times[odd] *= factor;
      EXPECT_EQ(speeds(times), (std::vector{1.0, 0.25})) << odd << ' ' << factor;
    }
  }
  EXPECT_EQ(speeds({48, 44, 40, 32, 30, 96, 88, 80, 64, 60}), (std::vector{1.0, 0.5}));
  EXPECT_TRUE(speeds({48, 44, 40, 32, 30, 62, 57, 52, 42, 39}).empty());
  EXPECT_TRUE(speeds({0, 0, 0, 0, 0, 9, 9, 9, 9, 9}).empty());
  EXPECT_TRUE(speeds({10, 20, 30, 40, 50, 60, 70, 80, 90, 100}).empty());
}

TEST(PipelineTrace, CountsARankOnceAndSaysWhenAFolderHoldsSeveralRuns) {
  const std::string first = generation(0, 0, 3).trace.text(0);
  const std::string second = generation(1, 0, 3).trace.text(1);
  const auto two_runs = analyze_texts({first, second, first, second});
  EXPECT_EQ(two_runs.ranks, 2);
  expect_note(two_runs, "Rank 0 is in 2 files");

  const Scratch folder;
  folder.write("0.json", first);
  folder.write("1.json", second);
  const auto named_twice = pipeline::analyze_traces({folder.path(), folder.path() + "/./1.json"});
  EXPECT_TRUE(named_twice.ranks == 2 && named_twice.notes.empty());
}

TEST(PipelineTrace, RefusesRunsOfAnotherBatchSizeOrModel) {
  const std::string first = generation(0, 0, 3).trace.text(0);
  expect_within(refusal_of_texts({first, generation(0, 3, 3).trace.text(0)}),
                "1.json are both of rank 0, but a layer puts out 64 bytes in one and 6144 in the other");
  StageTrace deeper{1};
  deeper.add("forward", "my body", 10, R"("layer":5,"kind":"body")");
  expect_within(refusal_of_texts({first, generation(1, 0, 3).trace.text(1), deeper.trace.text(1)}),
                R"(layer 5 is "my tail" on one rank and "my body" on another)");
}

TEST(PipelineTrace, RefusesALaterVersionOfTheFormat) {
  const std::string rest = generation(0, 0, 3).trace.text().substr(1);
  expect_within(summary(analyze_texts({R"({"collectivesTraceVersion":1,)" + rest})), "body my body 10 10");
  expect_refusal(R"({"collectivesTraceVersion":2,)" + rest, "reads only 1");
}

TEST(PipelineTrace, TakesSizesFromALayersOwnSpans) {
  StageTrace out;
  for (const int rows : {96, 1, 1}) {
    out.add("forward", "decoder", rows, fmt::format(R"("layer":0,"kind":"body","bytes":{})", 8 * rows));
    ++out.step;
  }
  const auto analysis = analyze_texts({out.trace.text()});
  expect_costs(analysis, "body decoder 1");
  EXPECT_EQ(analysis.costs.layers[0].output_bytes, 8);
}

TEST(PipelineTrace, PrefersTheGpuAndLeavesRecomputationOut) {
  StageTrace out;
  for (out.micro_batch = 0; out.micro_batch < 2; ++out.micro_batch) {
    for (const auto& [prefix, scale] : {std::pair<std::string, int>("", 1), {"gpu_", 10}}) {
      out.layer(prefix + "forward", 1, scale * (1 + 2 * out.micro_batch));
      out.layer(prefix + "recompute", 1, scale * 9);
      out.layer(prefix + "backward", 1, scale * 4);
    }
  }
  expect_costs(analyze_texts({out.trace.text()}), "body my body 20/40");
  expect_costs(analyze_texts({out.trace.text()}, {.clock = pipeline::TraceClock::host}), "body my body 2/4");
}

}  // namespace
}  // namespace collectives::detail
