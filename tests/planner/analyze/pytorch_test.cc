#include <algorithm>
#include <random>

#include "planner/analyze/traces.h"

namespace collectives::detail {
namespace {

using pipeline::TraceClock;

/// A forward pass of 800 microseconds, in which norms lie both inside the layers and behind them.
void add_model(TestTrace& trace, double start, double first_block = 100) {
  trace.module("Net_0", start, first_block + 700);
  trace.module("Embedding_0", start + 1, 10);
  trace.module("Block_0", start + 20, first_block);
  trace.module("Norm_0", start + 21, 5);
  trace.module("Linear_0", start + 30, 30);
  trace.module("Linear_1", start + 60, 30);
  start += first_block;
  trace.module("Block_1", start + 20, 300);
  trace.module("Norm_1", start + 21, 5);
  trace.module("Norm_2", start + 400, 7);
  trace.module("Linear_2", start + 410, 250);
}

constexpr const char* whole_model = "head Embedding 10; body Block 100 300; tail Norm 7; tail Linear 250";

TestTrace stepped_trace(const std::vector<double>& first_blocks, int micro_batches = 1) {
  TestTrace trace;
  for (int step = 0; step < std::ssize(first_blocks); ++step) {
    trace.add(fmt::format("ProfilerStep#{}", step), step * 1e5, 9e4, "user_annotation");
    trace.add(fmt::format("ProfilerStep#{}", step), step * 1e5 + 5e4, 9e4, "gpu_user_annotation");
    for (int part = 0; part < micro_batches; ++part)
      add_model(trace, step * 1e5 + part * 1e4, first_blocks[step]);
  }
  return trace;
}

TEST(PyTorchTrace, FindsTheLayersItselfInAnyOrderOfEvents) {
  TestTrace trace = stepped_trace({100, 100}, 3);
  std::ranges::shuffle(trace.events, std::mt19937(3));
  const auto analysis = analyze_texts({trace.text()});
  expect_costs(analysis, whole_model);
  expect_note(analysis, R"(Chose "Block" as the repeated block)");
  EXPECT_EQ(fmt::format("{} {} {}", analysis.steps, analysis.warm_up_steps, analysis.micro_batches), "2 0 3");
  EXPECT_TRUE(analysis.clock == TraceClock::host);
}

/// Blocks of 100, 101 and so on from time 100, which each hold two more of their class.
TestTrace sequential_blocks(int blocks, int first_number) {
  TestTrace trace;
  trace.module("Net_0", 0, 1000);
  for (int block = 0, number = first_number; block < blocks; ++block) {
    const double start = 100 + 200 * block;
    trace.module(fmt::format("Sequential_{}", number++), start, 100 + block);
    for (const double inside : {1, 50})
      trace.module(fmt::format("Sequential_{}", number++), start + inside, 40);
  }
  return trace;
}

TEST(PyTorchTrace, TellsSequentialBlocksFromTheSequentialThatListsThem) {
  TestTrace trace = sequential_blocks(3, 2);
  trace.module("Stem_0", 10, 30);
  trace.module("Sequential_0", 11, 20);
  trace.module("Sequential_1", 90, 700);
  trace.module("Sequential_11", 800, 50);
  const auto expect_blocks = [&](const pipeline::AnalysisOptions& options) {
    const auto analysis = analyze_texts({trace.text()}, options);
    expect_costs(analysis, "head Stem 30; body Sequential 100 101 102; tail outer Sequential 50");
    EXPECT_EQ(fmt::format("{}", fmt::join(analysis.notes, "")).find("missing"), std::string::npos);
  };
  expect_blocks({});
  expect_blocks({.layers = {"Sequential"}});
  expect_blocks({.head = {"Stem"}, .tail = {"outer Sequential"}});

  TestTrace wrapped = sequential_blocks(3, 2);
  wrapped.module("Sequential_0", 5, 900);
  wrapped.module("Embedding_0", 10, 30);
  wrapped.module("Sequential_1", 90, 700);
  expect_costs(analyze_texts({wrapped.text()}), "head Embedding 30; body Sequential 100 101 102");
}

TEST(PyTorchTrace, TakesSequentialsThatAreAlikeAsBlocksWhateverTheyHold) {
  expect_costs(analyze_texts({sequential_blocks(2, 0).text()}), "body Sequential 100 101");
}

TEST(PyTorchTrace, TakesNamesFromFlagsOrAFile) {
  const std::string text = stepped_trace({100}).text();
  expect_costs(analyze_texts({text}, {.layers = {"Block"}, .head = {"Embedding"}, .tail = {"Norm"}}),
               "head Embedding 10; body Block 100 300; tail Norm 7");
  const Scratch folder;
  folder.write("trace.json", text);
  folder.write("model_layers.json", R"([{"name":"other","auto_partition_layer":{"Cell":2}},
      {"name":"net","pre_defined_layer":{"Embedding":0,"Linear":-1},"auto_partition_layer":{"Block":3}}])");
  const auto analysis = pipeline::analyze_traces({folder.path()}, {.model = "net"});
  expect_costs(analysis, "head Embedding 10; body Block 100 300 200; tail Linear 250");
  expect_note(analysis, "The others get the mean");
  EXPECT_EQ(analysis.costs.name, "net");
  expect_within(refusal_of({folder.path()}), R"(--model must be one of "other", "net")");
  expect_within(refusal_of({folder.path()}, {.model = "other"}), "model_layers.json matches nothing");
  folder.write("model_layers.json", R"({"auto_partition_layer":{"Block":3.0}})");
  expect_within(summary(pipeline::analyze_traces({folder.path()})), "Block 100 300 200;");
}

TEST(PyTorchTrace, SaysWhatIsWrongWithAFileOfNames) {
  const Scratch folder;
  folder.write("trace.json", stepped_trace({100}).text());
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"([{"name":"m","pre_defined_layer":{"In":1}}])", R"(pre_defined_layer["In"] of model "m" is 1)"},
      {R"([{"pre_defined_layer":{"In":null}}])", "is null, but must be a whole number from -1 to 0"},
      {R"([{"auto_partition_layer":{"Block":NaN}}])", R"(["Block"] of model "" is "NaN")"},
      {R"([{"auto_partition_layer":["Block"]}])", "is an array, but must be an object"},
      {R"([{"name":7}])", "[0].name is 7, but must be a string"},
      {"[7]", "[0] is 7, but must be an object"},
      {R"([{"predefined_layers":{"In":0}}])", R"(did you mean "pre_defined_layer"?)"},
      {R"([{"auto_partition_layer":{"Block":2,"Block":3}}])", R"(["Block"] of model "" is given twice)"},
      {"[]", "it lists no model"},
      {"[{}]", "it has neither"},
      {"[{},]", "is wrong: it is not JSON: parse error at line 1"},
      {R"({"auto_partition_layer":{"Block":2}})" + std::string("\0x", 2), "byte 36 is zero"}};
  for (const auto& [text, reason] : cases) {
    folder.write("model_layers.json", text);
    expect_within(refusal_of({folder.path()}), reason);
  }
  folder.write("model_layers.json", R"([{"name":"m"},{"name":"m"}])");
  expect_within(refusal_of({folder.path()}, {.model = "m"}), R"(two models called "m")");
  expect_within(refusal_of({folder.path()}, {.model_layers = "/absent"}), "No such file");
}

TEST(PyTorchTrace, RefusesNamesThatGiveNoTime) {
  const std::string text = stepped_trace({100}).text();
  expect_refusal(
      text, "\"blok\" from --layers matches nothing in the traces\nLikely names:\n  \"Block\" (2 instances)",
      {.layers = {"blok"}});
  expect_refusal(text, "matches no forward pass of its own", {.tail = {"Norm_1"}});
  expect_refusal(text, "matches no forward pass of its own", {.layers = {"Block"}, .head = {"Net"}});
  expect_refusal(text, "two kinds of layer", {.head = {"Norm"}, .tail = {"Norm"}});
  expect_refusal(text, "launch no work on a device", {.clock = TraceClock::device});
}

TEST(PyTorchTrace, DropsWarmUpAndOutliers) {
  const auto analysis = analyze_texts({stepped_trace({900, 150, 98, 102, 5000, 99, 101}).text()});
  expect_costs(analysis, whole_model);
  EXPECT_EQ(
      fmt::format("{} {} {} {}", analysis.steps, analysis.warm_up_steps, analysis.outliers, analysis.samples),
      "5 2 1 24");
  expect_costs(analyze_texts({stepped_trace({900, 90, 110}).text()}), whole_model);

  TestTrace unmarked;
  for (int call = 0; call < 6; ++call) add_model(unmarked, call * 1e4, call < 2 ? 900 : 100);
  expect_costs(analyze_texts({unmarked.text()}), whole_model);
  expect_costs(analyze_texts({unmarked.text()}, {.micro_batches = 2}), whole_model);
}

TEST(PyTorchTrace, NamesARankThatLosesMuchTimeToOutliers) {
  const std::string quiet = stepped_trace({100, 100, 100, 100, 100, 100, 9000}).text(0);
  EXPECT_EQ(fmt::format("{}", fmt::join(analyze_texts({quiet}).notes, "")).find("busy"), std::string::npos);
  const std::string busy = stepped_trace({100, 100, 100, 1567, 100, 1568, 100}).text(1);
  const auto analysis = analyze_texts({quiet, busy});
  expect_note(analysis, "Outliers took 50% of the time in ");
  expect_note(analysis, "/1.json, so that rank is slower");
}

TEST(PyTorchTrace, DividesAStepAmongTheMicroBatchesGiven) {
  expect_costs(analyze_texts({stepped_trace({100}, 4).text()}, {.micro_batches = 4}), whole_model);
  const auto halved = analyze_texts({stepped_trace({100}).text()}, {.micro_batches = 2});
  expect_costs(halved, "head Embedding 5; body Block 50 150; tail Norm 3.5; tail Linear 125");
  expect_note(halved, "divided among 2");
}

TEST(PyTorchTrace, SpreadsWhatRunsOnceInAStepOverItsMicroBatches) {
  for (const int count : {2, 4}) {
    TestTrace trace = stepped_trace({100, 100}, count);
    for (const double step : {0.0, 1e5}) trace.module("Metric_0", step + 8e4, 80);
    const std::string wanted = fmt::format("{}; tail Metric {}", whole_model, 80 / count);
    const auto analysis = analyze_texts({trace.text()});
    expect_costs(analysis, wanted);
    expect_note(analysis, fmt::format(R"("Metric" runs in 2 of {} micro-batches)", 2 * count));
    expect_costs(analyze_texts({trace.text()}, {.micro_batches = count}), wanted);
  }
}

TEST(PyTorchTrace, JoinsDeviceTimeByCorrelationOnTheSameThread) {
  TestTrace trace;
  trace.module("Block_0", 0, 100);
  trace.launch(10, 7);
  trace.add("cuLaunchKernel", 10.5, 1, "cuda_driver", R"("correlation":1)");
  trace.add("copy", 900, 2, "gpu_memcpy", R"("correlation":1)");
  trace.module("Block_1", 100, 100);
  trace.add("cudaLaunchKernel", 100, 1, "Runtime", R"("correlation":"99")");
  trace.add("old", 950, 20, "Kernel", R"("correlation":99.0)");
  trace.launch(200, 1000);
  trace.tid = 2;
  trace.launch(50, 1000);
  const auto analysis = analyze_texts({trace.text()});
  expect_costs(analysis, "body Block 9 20");
  EXPECT_TRUE(analysis.clock == TraceClock::device);
  expect_costs(analyze_texts({trace.text()}, {.clock = TraceClock::host}), "body Block 100 100");
}

TEST(PyTorchTrace, CountsWorkThatOverlapsOnTwoStreamsOnce) {
  TestTrace trace;
  trace.module("Block_0", 0, 100);
  trace.launch(10, 100);
  trace.add("cudaLaunchKernel", 20, 1, "cuda_runtime", R"("correlation":99)");
  trace.module("Block_1", 100, 100);
  trace.launch(110, 100);
  trace.tid = 20;
  trace.add("ncclDevKernel_AllGather", 50'000, 230, "kernel", R"("correlation":99)");
  expect_costs(analyze_texts({trace.text()}), "body Block 130 100");
}

TEST(PyTorchTrace, SaysHowToRecordModulesAndOffersNoOptimizerAsALayer) {
  TestTrace trace;
  trace.add("DistributedDataParallel.forward", 0, 100, "user_annotation");
  trace.op("aten::mm", 10, 50, 1);
  trace.add("Optimizer.step#AdamW.step", 200, 100, "user_annotation");
  const Scratch folder;
  folder.write("trace.json", trace.text());
  for (const auto& layers : {std::vector<std::string>{}, {"Block"}}) {
    const std::string refusal = refusal_of({folder.path()}, {.layers = layers});
    expect_within(refusal, "record again under torch.profiler.profile(with_stack=True)");
    EXPECT_EQ(refusal.find("Likely names"), std::string::npos) << refusal;
  }
  trace.module("OptimizedModule_0", 1, 90);
  trace.add("Torch-Compiled Region: 0/0", 2, 80, "cpu_op");
  expect_refusal(trace.text(), "record again without torch.compile");
}

TEST(PyTorchTrace, FindsBackwardTimesAndLeavesRecomputationOut) {
  TestTrace trace;
  // Layer 0 is under a reentrant checkpoint, layer 1 under the other kind, and layer 2 under none.
  trace.op("CheckpointFunction", 0, 100, 1);
  trace.module("Block_0", 1, 90);
  trace.module("Block_1", 100, 100);
  trace.op("aten::mm", 110, 10, 2);
  trace.op("aten::view", 190, 1, 3);
  trace.module("Block_2", 200, 100);
  trace.op("aten::mm", 210, 10, 3);
  trace.tid = 2;
  trace.node(1000, 200, 3);
  trace.add("autograd::engine::evaluate_function: torch::autograd::AccumulateGrad", 1200, 5, "cpu_op");
  trace.node(1300, 330, 2);
  trace.module("Block_1", 1310, 110);
  trace.node(2000, 500, 1);
  trace.module("Block_0", 2010, 120);
  trace.op("aten::mm", 2020, 10, 2);
  trace.node(2200, 240, 2);
  const auto analysis = analyze_texts({trace.text()});
  expect_costs(analysis, "body Block 90/240 100/220 100/205");
  expect_note(analysis, "Left 2 recomputed");
}

TEST(PyTorchTrace, ReadsAnnotations) {
  TestTrace numbered;
  numbered.add("## forward ##", 0, 500, "Operator");
  numbered.add("embed", 0, 10, "Operator");
  numbered.add("model.layers.0", 10, 100, "Operator");
  numbered.add("model.layers.0.mlp", 20, 50, "Operator");
  numbered.add("model.layers.1", 110, 300, "Operator");
  numbered.add("model.layers.1.backward", 500, 600, "Operator");
  numbered.add("## backward ##", 1100, 500, "Operator");
  numbered.add("model.layers.0", 1100, 200, "Operator");
  numbered.add("clip_grad_norm", 1700, 50, "Operator");
  expect_costs(analyze_texts({numbered.text()}), "head embed 10; body model.layers 100/200 300/600");

  TestTrace alike;
  alike.add("step", 0, 1000, "user_annotation");
  for (const int start : {0, 500}) {
    alike.add("block", start + 1, 100, "user_annotation");
    alike.add("block", start + 101, 300, "user_annotation");
  }
  expect_costs(analyze_texts({alike.text()}, {.micro_batches = 2}), "body block 100 300");
}

TEST(PyTorchTrace, KeepsSeveralKindsOfLayerInOrder) {
  TestTrace trace;
  for (int start = 0; const char* name : {"DenseLayer_0", "MoeLayer_0", "MoeLayer_1", "DenseLayer_1"}) {
    start += 100;
    trace.module(name, start, start / 10.0);
  }
  expect_costs(analyze_texts({trace.text()}), "body DenseLayer 10; body MoeLayer 20 30; body DenseLayer 40");
}

TEST(PyTorchTrace, FindsKindsOfLayerThatLieInDifferentModules) {
  // Whichever is the longer, and neither what holds them nor what they hold.
  for (const int encoder : {150, 250}) {
    TestTrace trace;
    trace.module("LayerStack_0", 0, 2 * encoder + 410);
    for (int start = 1; const std::string kind : {"Encoder", "Decoder"}) {
      const int time = start == 1 ? encoder : 200;
      trace.module(kind + "_0", start++, 2 * time + 1);
      for (const int index : {0, 1}) {
        trace.module(fmt::format("{}Layer_{}", kind, index), start, time);
        trace.module(fmt::format("{}MlpBlock_{}", kind, index), start + 1, 90);
        start += time;
      }
    }
    expect_costs(analyze_texts({trace.text()}),
                 fmt::format("body EncoderLayer {0} {0}; body DecoderLayer 200 200", encoder));
  }
}

TEST(PyTorchTrace, FindsModulesBeforeAndAfterAnnotatedLayers) {
  TestTrace trace;
  add_model(trace, 0);
  trace.add("layer_0", 19, 101, "user_annotation");
  trace.add("layer_1", 120, 301, "user_annotation");
  expect_costs(analyze_texts({trace.text()}),
               "head Embedding 10; body layer 101 301; tail Norm 7; tail Linear 250");
}

TEST(PyTorchTrace, CountsAModuleBetweenLayersInTheOneBefore) {
  TestTrace trace;
  for (const int start : {0, 1000}) {
    trace.module("Block_0", start, 100);
    trace.module("Linear_7", start + 100, 5);
    trace.module("Block_1", start + 200, 100);
    trace.module("Linear_8", start + 300, 50);
  }
  const auto analysis = analyze_texts({trace.text()});
  expect_costs(analysis, "body Block 105 100; tail Linear 50");
  expect_note(analysis, R"("Linear" runs between layers)");
  expect_costs(analyze_texts({trace.text()}, {.layers = {"Block", "Linear_7"}}),
               "body Block 100; body Linear_7 5; body Block 100; tail Linear 50");
}

TEST(PyTorchTrace, TakesRanksWithOneTailForReplicasWhateverElseTheyRun) {
  for (const int busy_rank : {0, 1, 2}) {
    for (const int start : {500, 5000}) {
      std::vector<std::string> texts;
      for (int rank = 0; rank < 3; ++rank) {
        TestTrace trace;
        add_model(trace, 1000);
        if (rank == busy_rank) trace.module("Metric_0", start, 1);
        texts.push_back(trace.text(rank));
      }
      expect_within(summary(analyze_texts(texts)), "; body Block 100 300; ");
    }
  }
}

TEST(PyTorchTrace, AveragesFilesOfOneRankOnlyIfTheyAgree) {
  for (const bool names_rank : {true, false}) {
    const auto run = [&](double time, int layers = 2) {
      TestTrace trace;
      for (int layer = 0; layer < layers; ++layer)
        trace.module(fmt::format("Block_{}", layer), 1000 * layer, time);
      return names_rank ? trace.text() : "[" + trace.list() + "]";
    };
    const auto analysis = analyze_texts({run(100), run(110)});
    expect_costs(analysis, "body Block 105 105");
    expect_note(analysis, "They agree, and are averaged");
    expect_within(refusal_of_texts({run(100), run(200)}), "take 0.2 ms in one and 0.4 ms in the other");
    expect_within(refusal_of_texts({run(100), run(100, 3)}), "they hold different layers");
  }
}

TEST(PyTorchTrace, AveragesReplicasAndJoinsStages) {
  const auto rank = [](int number, const char* end, double time) {
    TestTrace trace;
    if (end[0] == 'E') trace.module(end, 0, 10);
    trace.module("Block_0", 100, time);
    trace.module("Block_1", 500, time + 1);
    if (end[0] == 'L') trace.module(end, 900, 50);
    return trace.text(number);
  };
  expect_costs(analyze_texts({rank(0, "", 100), rank(1, "", 300)}), "body Block 200 201");
  const auto analysis =
      analyze_texts({rank(5, "Linear_8", 310), rank(4, "Linear_8", 290), rank(0, "Embedding_0", 90),
                     rank(1, "Embedding_0", 110), rank(2, "", 200), rank(3, "", 200)});
  expect_costs(analysis, "head Embedding 10; body Block 100 101 200 201 300 301; tail Linear 50");
  expect_note(analysis, "3 pipeline stages");

  for (const std::vector<std::string>& texts :
       {std::vector{rank(0, "Embedding_0", 100), rank(2, "Linear_8", 100), rank(3, "Linear_8", 100)},
        {rank(0, "Embedding_0", 100), rank(1, "Embedding_0", 100), rank(2, "", 100),
         rank(4, "Linear_8", 100)}}) {
    expect_within(refusal_of_texts(texts), "give the same number of ranks for every stage");
  }
  expect_costs(analyze_texts({rank(0, "Embedding_0", 90), rank(0, "Embedding_0", 110), rank(1, "", 200),
                              rank(2, "Linear_8", 300)}),
               "head Embedding 10; body Block 100 101 200 201 300 301; tail Linear 50");

  TestTrace embeddings;
  embeddings.module("Lookup_0", 0, 10);
  embeddings.module("Lookup_1", 10, 10);
  embeddings.module("Embedding_0", 20, 10);
  expect_costs(analyze_texts({embeddings.text(0), rank(1, "Linear_8", 100)}),
               "head Embedding 10; body Block 100 101; tail Linear 50");
}

}  // namespace
}  // namespace collectives::detail
