// `collectives plan`.
#include <gtest/gtest.h>

#include <iterator>

#include "launch/process.h"
#include "planner/slow_planner.h"

namespace collectives::pipeline::test {
namespace {

class PlanCommand : public ::testing::Test {
 protected:
  PlanCommand() {
    folder_.write("costs.json", R"({"name": "toy", "layers_description": [
      {"name": "In", "type": "HEAD", "time": 0, "memory_parameter": 0},
      {"name": "Block", "type": "BODY", "nb_layer": 9, "time": 10, "memory_parameter": 100,
       "memory_activation": 100, "memory_select_rec": 60, "memory_recompute": 0},
      {"name": "Out\u001b", "type": "TAIL", "time": 30, "memory_parameter": 0}]})");
    folder_.write("measured.json", R"({"stage_speeds": [1, 0.3333, 1], "layers_description": [
      {"name": "Block", "type": "BODY", "nb_layer": 14, "time": 1}]})");
  }

  /// Its stdout and then its stderr.
  std::string run(const std::string& arguments, int status = 0) {
    std::istringstream words(arguments);
    std::vector<std::string> command = {COLLECTIVES_PROGRAM, "plan"};
    command.insert(command.end(), std::istream_iterator<std::string>(words), {});
    detail::Process process(command, folder_.path());
    EXPECT_EQ(process.wait(), status) << arguments << '\n' << process.err();
    return process.out() + process.err();
  }

  detail::Scratch folder_;
};

TEST_F(PlanCommand, PrintsATableAndWritesAPlanAndAPicture) {
  EXPECT_EQ(
      run("costs.json --stages 2 --micro-batches 8 --memory-limit 1500 --output plan.json --svg plan.svg"),
      R"(toy: 1f1b, 2 stages, 8 micro-batches

stage  layers  recompute    forward ms  backward ms  bubble  peak MB  contents
    0       6  4 selective          60        123.2   10.8%     1480  In, 6 x Block
    1       3  -                    60          120   12.3%      600  3 x Block, Out?

Step time:   1642.4 ms, with a bubble of 11.5%
Even split:  1830 ms, so the gain is 1.114x
Search:      proven best
)");
  const Plan plan = load_plan(folder_.path() + "/plan.json");
  EXPECT_TRUE(plan.layers == (std::vector<std::vector<int>>{{6}, {3}}) && plan.micro_batches == 8);
  EXPECT_EQ(folder_.read("plan.svg"), draw_timeline(load_layer_costs(folder_.path() + "/costs.json"), plan));
}

TEST_F(PlanCommand, PrintsJsonThatIsAPlanFile) {
  const std::string json = run("costs.json --stages 2 --schedule forward-only --json");
  EXPECT_TRUE(parse_plan(json) == (Plan{{{6}, {3}}, Schedule::forward_only, 2}));
  for (const char* field : {R"("step_time": 120.0)", R"("recomputed": 0)", R"("memory": 600.0)",
                            R"("proven_best": true)", R"("even_step_time": 140.0)"}) {
    EXPECT_PRED2(contains, json, field);
  }
}

TEST_F(PlanCommand, PlansZeroBubble) {
  folder_.write("unit.json",
                R"({"layers_description": [{"name": "Block", "type": "BODY", "nb_layer": 4, "time": 1}]})");
  const std::string json = run("unit.json --stages 4 --micro-batches 8 --schedule zero-bubble --json");
  EXPECT_TRUE(parse_plan(json) == (Plan{split_evenly(4, 4), Schedule::zero_bubble, 8}));
  EXPECT_PRED2(contains, json, R"("step_time": 27.0)");
}

TEST_F(PlanCommand, GivesASlowStageFewerLayersAndNamesIt) {
  const std::string note = "Stage 1 is 3x slower than the fastest, and has 2 of the 14 body layers.";
  EXPECT_PRED2(contains, run("measured.json --stages 3 --micro-batches 24"), note);
  EXPECT_PRED2(contains, run("measured.json --stages 3 --micro-batches 24 --speeds 3,1,3 --json"), note);
  EXPECT_FALSE(contains(run("measured.json --stages 3 --speeds 1"), "slower"));
  EXPECT_PRED2(contains, run("measured.json --stages 2"), "stage_speeds is for 3 stages");
}

TEST_F(PlanCommand, SimulatesASplitThatTheUserTypes) {
  EXPECT_PRED2(contains, run("costs.json --split 8,1 --objective throughput"), "Step time:   160 ms");
  EXPECT_PRED2(contains, run("costs.json --split 8,1 --objective latency --link-latency 1,2"),
               "Step time:   123 ms");
  EXPECT_PRED2(contains, run("costs.json --split 8,1 --memory-limit 700", 1),
               "stage 0 needs at least 800 MB");
  EXPECT_PRED2(contains, run("costs.json --stages 2 --memory-limit 400", 1), "would do is 500 MB");
}

TEST_F(PlanCommand, PlansInferenceForVllm) {
  // Training would need activations, which this file lacks, and would balance the slow backward passes.
  folder_.write("served.json", R"({"layers_description": [
      {"name": "A", "type": "BODY", "nb_layer": 4, "time": 1, "backward_time": 50, "memory_parameter": 1},
      {"name": "B", "type": "BODY", "nb_layer": 4, "time": 1, "memory_parameter": 1}]})");
  const std::string flags = "served.json --stages 2 --micro-batches 8 --export vllm";
  EXPECT_EQ(run(flags), "VLLM_PP_LAYER_PARTITION=4,4\n");
  EXPECT_EQ(run(flags + " --memory-limit 9"), "VLLM_PP_LAYER_PARTITION=4,4\n");
  EXPECT_EQ(run(flags + " --schedule 1f1b"), "VLLM_PP_LAYER_PARTITION=2,6\n");
}

TEST_F(PlanCommand, SaysWhenABandwidthHasNoSizesToActOn) {
  EXPECT_PRED2(contains, run("costs.json --stages 2 --link-bandwidth 1"), "has no effect");
  folder_.write("sized.json", R"({"layers_description": [
      {"name": "Block", "type": "BODY", "nb_layer": 2, "time": 1, "output_bytes": 8}]})");
  EXPECT_FALSE(contains(run("sized.json --stages 2 --link-bandwidth 1"), "has no effect"));
}

TEST_F(PlanCommand, ExportsToOtherFrameworks) {
  EXPECT_EQ(run("costs.json --stages 2 --objective throughput --export vllm"),
            "VLLM_PP_LAYER_PARTITION=6,3\n");
  EXPECT_EQ(run("costs.json --split 6,3 --memory-limit 1200 --export mindformers"),
            "offset: [2, -1]\npp_interleave_num: 1\nrecompute: [1, 0]\nselect_recompute: [6, 0]\n"
            "select_comm_recompute: [1, 0]\n");
  EXPECT_PRED2(contains, run("costs.json --split 4,2,3,0 --schedule interleaved --export mindformers"),
               "offset: [[2, 0], [1, -2]]\npp_interleave_num: 2\nrecompute: [[0, 0], [0, 0]]\n");

  folder_.write("late.json",
                R"({"layers_description": [{"name": "Block", "type": "BODY", "nb_layer": 3, "time": 2,
      "forward_times": [3, 1, 2], "memory_parameter": 0, "memory_activation": 1, "memory_recompute": 0}]})");
  const std::string late = run("late.json --stages 1 --memory-limit 2 --export mindformers");
  EXPECT_TRUE(contains(late, "\nrecompute: [2]") && contains(late, "more layers than the plan")) << late;
}

TEST_F(PlanCommand, PlansAStreamOfAnyLength) {
  EXPECT_PRED2(contains, run("costs.json --stages 2 --objective throughput --micro-batches 400000"),
               "Step time:   24000000 ms");
}

TEST_F(PlanCommand, RefusesWrongUsage) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "--stages is required"},
      {"--stages 0", "--stages is"},
      {"--stages 12", "cannot be split over 12 stages"},
      {"--stages 8 --micro-batches 100000", "Plan for 32768 or fewer"},
      {"--split 4,5 --micro-batches 400000 --objective latency", "Plan for 131072 or fewer"},
      {"--stages 2 --schedule zigzag", "one of: forward-only"},
      {"--stages 2 --chunks 2", "only interleaved"},
      {"--stages 2 --schedule gpipe --objective latency", "--objective is for"},
      {"--stages 2 --memory-limit 80GB", "without units"},
      {"--stages 2 --memory-limit nan", "--memory-limit is nan"},
      {"--stages 2 --memory-limit 53,000", "thousands"},
      {"--stages 2 --speeds 1,0", "--speeds is 0"},
      {"--stages 2 --link-latency 1,2,3", "has 3 values"},
      {"--stages 3 --split 4,5", "has 2 counts, but must have 3"},
      {"--split 4,4", "8 body layers in all, but the model has 9"},
      {"--split 4,0,5", "stage 1 is 0"},
      {"--stages 2 --export vllm --json", "choose one"},
      {"--stages 2 --schedule interleaved --export vllm", "one chunk"}};
  for (const auto& [flags, reason] : cases) EXPECT_PRED2(contains, run("costs.json " + flags, 2), reason);
  EXPECT_PRED2(contains, run("costs.json --stages 2 --svg absent/plan.svg", 1),
               R"(cannot write to "absent/plan.svg")");
}

}  // namespace
}  // namespace collectives::pipeline::test
