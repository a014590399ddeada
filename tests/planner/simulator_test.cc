#include <gtest/gtest.h>

#include <algorithm>

#include "planner/slow_planner.h"

namespace collectives::pipeline::test {
namespace {

LayerCosts blocks(int count, double time, double bytes = 0) {
  return {.layers = {{.name = "block",
                      .count = count,
                      .forward_time = time,
                      .output_bytes = bytes,
                      .parameter_memory = 100,
                      .activation_memory = 10}}};
}

std::vector<double> peaks(const Prediction& prediction) {
  std::vector<double> list(prediction.stages.size());
  std::ranges::transform(prediction.stages, list.begin(), &StagePrediction::memory);
  return list;
}

TEST(Simulator, GivesTheKnownTimesOfOneForwardOneBackward) {
  const Plan plan{split_evenly(4, 4), Schedule::one_f_one_b, 16};
  for (const double bytes : {0.0, 1e6}) {
    LayerCosts costs = blocks(4, 8, bytes);
    EXPECT_EQ(simulate(costs, plan).step_time, 456);
    costs.layers[0].forward_times = {8, 8, 8, 8.8};
    EXPECT_NEAR(simulate(costs, plan).step_time, 494.4, 1e-9);
  }
}

TEST(Simulator, GivesTheTextbookTimeBubbleAndMemoryOfEachSchedule) {
  const LayerCosts costs = blocks(8, 1);
  const Prediction gpipe = simulate(costs, {split_evenly(8, 4), Schedule::gpipe, 8});
  const Prediction chain = simulate(costs, {split_evenly(8, 4), Schedule::one_f_one_b, 8});
  const Prediction ring = simulate(costs, {split_evenly(8, 4, 2), Schedule::interleaved, 8});
  const Prediction forward =
      simulate(costs, {split_evenly(8, 4), Schedule::forward_only, 8}, {}, Objective::latency);
  EXPECT_EQ((std::vector{gpipe.step_time, chain.step_time, ring.step_time, forward.step_time}),
            (std::vector<double>{11 * 6, 11 * 6, 9.5 * 6, 11 * 2}));
  EXPECT_EQ(peaks(gpipe), std::vector<double>(4, 360));
  EXPECT_EQ(peaks(chain), (std::vector<double>{280, 260, 240, 220}));
  EXPECT_EQ(peaks(ring), (std::vector<double>{310, 290, 270, 250}));
  EXPECT_EQ(peaks(forward), std::vector<double>(4, 200));
  EXPECT_NEAR(chain.stages[2].bubble, 3.0 / 11, 1e-12);
}

TEST(Simulator, GivesTheKnownTimesAndMemoryOfZeroBubble) {
  const Plan plan{split_evenly(4, 4), Schedule::zero_bubble, 8};
  for (const double bytes : {0.0, 1e6}) {
    LayerCosts costs = blocks(4, 1, bytes);
    EXPECT_EQ(simulate(costs, {plan.layers, Schedule::one_f_one_b, 8}).step_time, 33);
    const Prediction prediction = simulate(costs, plan);
    EXPECT_EQ(prediction.step_time, 27);
    EXPECT_EQ(peaks(prediction), std::vector<double>(4, 140));
    EXPECT_EQ(prediction.stages[1].backward_time, 2);
    EXPECT_NEAR(prediction.stages[1].bubble, 3.0 / 27, 1e-12);
    costs.layers[0].backward_weights_share = 0.25;
    EXPECT_EQ(simulate(costs, plan).step_time, 30);
    costs.layers[0].backward_weights_share = 0;
    EXPECT_EQ(simulate(costs, plan).step_time, 33);
  }
}

TEST(Simulator, PutsOffNothingOfALayerThatIsRecomputedFully) {
  LayerCosts costs = blocks(4, 1);
  costs.layers[0].recompute = {{Recompute::selective, {3, 1}}, {Recompute::full, {3, 1}}};
  const auto time = [&](Recompute mode) {
    return simulate(costs, {split_evenly(4, 4), Schedule::zero_bubble, 8, std::vector(4, mode)}).step_time;
  };
  EXPECT_EQ(time(Recompute::full), 11 * 4);
  EXPECT_EQ(time(Recompute::selective), 11 * 4 - 2 * 3);
}

TEST(Simulator, LimitsAStreamByItsSlowestStageOrItsRoundTrip) {
  const std::vector<StageHardware> stages(2, {.link_latency = 1, .link_bandwidth = 1});
  const auto lap = [&](int in_flight, double bytes) {
    return simulate(blocks(5, 2, bytes), {{{3}, {2}}, Schedule::forward_only, in_flight}, stages).step_time;
  };
  EXPECT_EQ(lap(1, 0), 6 + 1 + 4 + 1);
  EXPECT_EQ(lap(3, 0), 3 * 6);
  // A large message keeps its sender until it arrives.
  EXPECT_EQ(lap(3, 2e6), 3 * (6 + 2 + 1));
}

TEST(Simulator, RefusesAPlanThatDoesNotFitTheLayers) {
  const auto why = [](const Plan& plan, const std::vector<StageHardware>& stages = {}) {
    return refusal([&] { simulate(blocks(2, 1), plan, stages); });
  };
  EXPECT_PRED2(contains, why({{{1}, {2}}}), "3 body layers in all, but the model has 2");
  EXPECT_PRED2(contains, why({{{0}, {2}}}), "stage 0 no layer");
  EXPECT_PRED2(contains, why({{{2}}, Schedule::gpipe, 1, {Recompute::none, Recompute::full}}),
               R"(memory_recompute of layer "block" is missing)");
  EXPECT_PRED2(contains, why({{{2}}}, {{}, {}}), "the hardware of 2");
  EXPECT_PRED2(contains, why({{{2}}}, {{.speed = 0}}), "the speed of stage 0 is 0");
  EXPECT_PRED2(contains, why({{{2}}}, {{.link_latency = NAN}}), "the link latency of stage 0 is nan");
}

TEST(Timeline, HasABarForEachComputationAndEscapesNames) {
  LayerCosts costs = blocks(2, 1);
  costs.name = "a</text><script>&\"\x01\xff\xef\xbf\xbf é";
  costs.layers[0].name = "<b>";
  const std::string svg = draw_timeline(costs, {{{1}, {1}}, Schedule::one_f_one_b, 3});
  EXPECT_PRED2(contains, svg, ">a&lt;/text&gt;&lt;script&gt;&amp;&quot;????? é<");
  EXPECT_PRED2(contains, svg, ">1 x &lt;b&gt;<");
  int labels = 0;
  for (std::size_t at = 0; (at = svg.find("#1a1a1a\">2<", at)) != std::string::npos; ++at) ++labels;
  EXPECT_EQ(labels, 4);
}

TEST(Timeline, ShowsTheWeightsPassesOfZeroBubbleInAColourOfTheirOwn) {
  const auto count_green = [](Schedule schedule) {
    const std::string svg = draw_timeline(blocks(2, 1), {{{1}, {1}}, schedule, 3});
    int count = 0;
    for (std::size_t at = 0; (at = svg.find("#4fb99f", at)) != std::string::npos; ++at) ++count;
    return count;
  };
  // One is in the key.
  EXPECT_EQ(count_green(Schedule::zero_bubble), 2 * 3 + 1);
  EXPECT_EQ(count_green(Schedule::one_f_one_b), 0);
}

TEST(Timeline, StaysSmallAndFiniteWhateverTheSchedule) {
  EXPECT_LT(draw_timeline(blocks(2, 1), {{{1}, {1}}, Schedule::gpipe, 10000}).size(), 500'000U);
  for (const Schedule schedule : {Schedule::forward_only, Schedule::gpipe}) {
    EXPECT_FALSE(contains(draw_timeline(blocks(2, 0), {{{1}, {1}}, schedule, 2}), "nan"));
  }
}

}  // namespace
}  // namespace collectives::pipeline::test
