// From the stages' profiles to a split.
#include <gtest/gtest.h>

#include <cmath>

#include "generate/slow_model.h"
#include "models/profile.h"

namespace collectives::detail {
namespace {

/// Starts from 14 and 10 layers, with an output head that weighs and takes as much as 4.
MeasuredPlan plan_two_stages(std::array<double, 2> slowness, const PlanGoal& goal, double room_in_layers = 99,
                             const std::array<std::array<double, profile_passes>, 2>& lags = {}) {
  static const test::SlowModel slow({.layers = 24, .vocabulary_size = 1728});
  const LlamaFiles model(slow.folder());
  const auto room = static_cast<std::uint64_t>(room_in_layers * double(model.decoders[0].matrix_bytes()));
  std::vector<StageProfile> profiles;
  for (const double factor : slowness) {
    const std::chrono::microseconds layer(std::lround(1000 * factor));
    profiles.push_back(
        {.decoder = layer, .output = 4 * layer, .lags = lags.at(profiles.size()), .room_bytes = room});
  }
  return plan_from_profiles(model, {}, {.layers = {{14}, {10}}, .micro_batches = 2}, profiles, goal);
}

int on_first_stage(const MeasuredPlan& measured) { return measured.plan.layers[0][0]; }

constexpr PlanGoal free_goal{.lanes = 2, .may_fill_memory = 1};

TEST(Planning, GivesAStageThatIsThreeTimesSlowerFewerLayers) {
  const MeasuredPlan measured = plan_two_stages({1, 3}, free_goal);
  EXPECT_EQ(on_first_stage(measured), 21);
  EXPECT_NEAR(measured.forecast.speeds[1], 1. / 3, 1e-9);
  EXPECT_NEAR(measured.forecast.step_seconds, 2 * 0.021, 1e-9);
  EXPECT_EQ(on_first_stage(plan_two_stages({3, 1}, free_goal)), 7);
}

TEST(Planning, LetsAStageGrowOnlyAsFarAsItMay) {
  EXPECT_EQ(on_first_stage(plan_two_stages({1, 3}, free_goal, 18.5)), 18);
  EXPECT_EQ(on_first_stage(plan_two_stages({1, 3}, free_goal, 0)), 14);
  EXPECT_EQ(on_first_stage(plan_two_stages({1, 3}, {.lanes = 2})), 15);
  EXPECT_EQ(on_first_stage(plan_two_stages({1, 1.4}, free_goal)), 15);
}

TEST(Planning, PredictsThatStagesWaitForEachOthersSlowMoments) {
  const auto step = [](const std::array<double, profile_passes>& second) {
    return plan_two_stages({1, 1}, free_goal, 99, {{{0.5, -0.5}, second}}).forecast.step_seconds;
  };
  EXPECT_NEAR(step({0.5, -0.5}), 2 * 0.014, 1e-9);
  EXPECT_NEAR(step({-0.5, 0.5}), 2 * 0.014 * 1.2, 1e-9);
}

TEST(Planning, MovesNothingForASmallGain) {
  const MeasuredPlan measured = plan_two_stages({1, 1.1}, {.lanes = 1, .may_fill_memory = 1});
  EXPECT_EQ(on_first_stage(measured), 14);
  EXPECT_NEAR(measured.forecast.step_seconds, 0.014 * 2.1, 1e-9);
}

}  // namespace
}  // namespace collectives::detail
