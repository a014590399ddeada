#include "planner/partition.h"

#include <gtest/gtest.h>

#include "planner/slow_planner.h"

namespace collectives::pipeline::test {
namespace {

std::string why_none_fits(const Problem& problem) {
  return refusal([&] { choose_plan(problem.costs, problem.request); }, ErrorCode::unavailable);
}

void expect_allowed_and_as_predicted(const Problem& problem, const PlanChoice& choice) {
  const Outcome outcome = play(problem, choice.plan);
  EXPECT_PRED2(close, choice.prediction.step_time, outcome.step_time);
  EXPECT_LE(outcome.excess, 0);
  for (std::size_t stage = 0; stage < outcome.memory.size(); ++stage) {
    EXPECT_PRED2(close, choice.prediction.stages[stage].memory, outcome.memory[stage]);
    EXPECT_TRUE(choice.prediction.stages[stage].fits);
  }
}

void expect_least_memory_is_named(Problem problem, double excess) {
  const std::string message = why_none_fits(problem);
  ASSERT_PRED2(contains, message, "that would do is ");
  const double named = std::stod(message.substr(message.rfind(" is ") + 4));
  const double rise =
      contains(message, "rise") ? named : named - problem.request.stages[0].memory_limit.value();
  EXPECT_EQ(rise, excess) << message;
  const auto raise_limits = [&](double amount) {
    for (StageHardware& stage : problem.request.stages) {
      if (stage.memory_limit) *stage.memory_limit += amount;
    }
  };
  raise_limits(rise);
  expect_allowed_and_as_predicted(problem, choose_plan(problem.costs, problem.request));
  raise_limits(-0.01);
  EXPECT_PRED2(contains, why_none_fits(problem), "is short by 0.01 MB");
}

void expect_equal_to_brute_force(Problem (*make_problem)(unsigned)) {
  int without_plan = 0;
  int with_recompute = 0;
  for (unsigned seed = 0; seed < 400 && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = make_problem(seed);
    const Optimum best = brute_force(problem);
    if (std::isinf(best.step_time)) {
      ++without_plan;
      expect_least_memory_is_named(problem, best.excess);
      continue;
    }
    const PlanChoice choice = choose_plan(problem.costs, problem.request);
    expect_allowed_and_as_predicted(problem, choice);
    EXPECT_PRED2(close, choice.prediction.step_time, best.step_time);
    EXPECT_TRUE(choice.proven_best && choice.lower_bound == choice.prediction.step_time);
    EXPECT_EQ(choice.even_step_time.has_value(), std::isfinite(best.even_step_time));
    if (choice.even_step_time) {
      EXPECT_PRED2(close, *choice.even_step_time, best.even_step_time);
    }
    with_recompute += choice.plan.recompute.empty() ? 0 : 1;
  }
  EXPECT_TRUE(without_plan > 20 && with_recompute > 40) << without_plan << ' ' << with_recompute;
}

TEST(Partitioner, EqualsBruteForce) { expect_equal_to_brute_force(random_problem); }

TEST(Partitioner, EqualsBruteForceUnderZeroBubble) {
  expect_equal_to_brute_force(random_zero_bubble_problem);
}

void expect_true_lower_bounds(Problem (*make_problem)(unsigned)) {
  int unproven = 0;
  int beaten = 0;
  for (unsigned seed = 1000; seed < 1300 && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = make_problem(seed);
    const double best = brute_force(problem).step_time;
    if (std::isinf(best)) continue;
    for (const detail::SearchLimits limits :
         {detail::SearchLimits{0}, {600}, {3000}, {20000}, {.frontier_points = 0}}) {
      PlanChoice choice;
      const std::string why =
          refusal([&] { choice = detail::partition(problem.costs, problem.request, limits); },
                  ErrorCode::unavailable);
      if (contains(why, "that the search found")) continue;
      expect_allowed_and_as_predicted(problem, choice);
      const double time = choice.prediction.step_time;
      EXPECT_TRUE(choice.lower_bound > 0 && choice.lower_bound <= best * (1 + 1e-8)) << choice.lower_bound;
      EXPECT_TRUE(!choice.proven_best || close(time, best));
      EXPECT_LE(time, choice.even_step_time.value_or(time));
      unproven += choice.proven_best ? 0 : 1;
      beaten += close(time, best) ? 0 : 1;
    }
  }
  EXPECT_TRUE(unproven > 100 && beaten > 20) << unproven << ' ' << beaten;
}

TEST(Partitioner, GivesATrueLowerBoundWhenItRunsOutOfEffortOrRoom) {
  expect_true_lower_bounds(random_problem);
}

TEST(Partitioner, GivesATrueLowerBoundUnderZeroBubble) {
  expect_true_lower_bounds(random_zero_bubble_problem);
}

TEST(Partitioner, TakesTheLongerRecomputeIfZeroBubbleCanPutOffMoreOfIt) {
  LayerCost tight{.forward_time = 2, .parameter_memory = 0};
  tight.recompute = {{Recompute::selective, {6.1, 1}}, {Recompute::full, {6, 1}}};
  const LayerCosts costs{.layers = {{.forward_time = 2, .backward_time = 6}, tight}};
  const auto mode_under = [&](Schedule schedule) {
    return choose_plan(costs, {{{}, {}}, schedule, 4}).plan.recompute.at(1);
  };
  EXPECT_TRUE(mode_under(Schedule::one_f_one_b) == Recompute::full);
  EXPECT_TRUE(mode_under(Schedule::zero_bubble) == Recompute::selective);
}

TEST(Partitioner, GivesOneAnswerToAProblemThatItCannotFinish) {
  Problem problem{{.layers = {{.count = 40, .forward_time = 5}}},
                  {std::vector<StageHardware>(6), Schedule::interleaved, 12, 2}};
  for (int index = 0; index < 40; ++index) problem.costs.layers[0].forward_times.push_back(3 + index * 7 % 5);
  const PlanChoice first = detail::partition(problem.costs, problem.request, {1'000'000});
  const PlanChoice second = detail::partition(problem.costs, problem.request, {1'000'000});
  expect_allowed_and_as_predicted(problem, first);
  EXPECT_FALSE(first.proven_best);
  EXPECT_TRUE(first.plan == second.plan && first.lower_bound == second.lower_bound);
  EXPECT_LT(first.prediction.step_time, first.even_step_time.value());
}

TEST(Partitioner, BalancesAHeavyTailAndASlowStage) {
  const LayerCosts costs{
      .layers = {{.count = 30, .forward_time = 1}, {.kind = LayerKind::tail, .forward_time = 8}}};
  const auto split = [&](const std::vector<StageHardware>& stages, Objective objective) {
    const int in_flight = objective == Objective::latency ? 1 : 4;
    return choose_plan(costs, {.stages = stages, .micro_batches = in_flight, .objective = objective})
        .plan.layers;
  };
  using Split = std::vector<std::vector<int>>;
  EXPECT_EQ(split({{}, {}}, Objective::throughput), (Split{{19}, {11}}));
  EXPECT_EQ(split({{.speed = 1.0 / 3}, {}}, Objective::throughput), (Split{{9}, {21}}));
  EXPECT_EQ(split({{.speed = 1.0 / 3}, {}}, Objective::latency), (Split{{1}, {29}}));
  // Every split has the same latency here, so throughput decides.
  EXPECT_EQ(split({{}, {}}, Objective::latency), (Split{{19}, {11}}));
}

TEST(Partitioner, TakesOddModels) {
  const LayerCost head{.kind = LayerKind::head, .forward_time = 1};
  const LayerCost tail{.kind = LayerKind::tail, .forward_time = 2};
  const PlanRequest request{{{}, {}}, Schedule::one_f_one_b, 1};
  const PlanChoice no_body = choose_plan({.layers = {head, tail}}, request);
  EXPECT_TRUE(no_body.prediction.step_time == 9 && no_body.proven_best && !no_body.even_step_time);
  const PlanChoice no_time = choose_plan({.layers = {{.count = 4}}}, request);
  EXPECT_TRUE(no_time.plan.layers == split_evenly(4, 2) && no_time.proven_best);
}

TEST(Partitioner, RefusesWhatItCannotPlan) {
  const auto why = [](const LayerCost& layer, const PlanRequest& request) {
    return refusal([&] { choose_plan({.layers = {layer}}, request); });
  };
  const PlanRequest limited{{{.memory_limit = 5}}, Schedule::gpipe};
  EXPECT_PRED2(contains, why({}, {}), "the number of stages is 0");
  EXPECT_PRED2(contains, why({}, {{{}, {}}}), "1 body layers cannot be split over 2 stages");
  EXPECT_PRED2(contains, why({.count = 1001}, {{{}}}), "at most 1000");
  EXPECT_PRED2(contains,
               why({.count = 65, .parameter_memory = 0, .activation_memory = 0},
                   {limited.stages, Schedule::interleaved, 1, 65}),
               "use at most 64");
  EXPECT_PRED2(contains, why({.name = "x"}, limited), R"(memory_parameter of layer "x" is missing)");
  EXPECT_PRED2(contains, why({.name = "x", .parameter_memory = 1}, limited),
               R"(memory_activation of layer "x" is missing)");
}

TEST(Partitioner, CompletesAndExportsAGivenSplit) {
  const LayerCosts costs{
      .layers = {{.name = "Block", .count = 5, .forward_time = 1, .parameter_memory = 10}}};
  const PlanRequest request{.stages = std::vector(2, StageHardware{.memory_limit = 30}), .micro_batches = 2};
  const PlanChoice choice = complete_split(costs, request, {{4}, {1}});
  EXPECT_PRED2(close, choice.prediction.step_time, 8);
  EXPECT_PRED2(close, choice.prediction.stages[0].memory, 40);
  EXPECT_FALSE(choice.prediction.stages[0].fits);
  EXPECT_TRUE(choice.prediction.stages[1].fits);
  EXPECT_PRED2(close, choice.even_step_time.value_or(0), 6);
  EXPECT_EQ(export_plan(choice.plan, Framework::vllm).text, "VLLM_PP_LAYER_PARTITION=4,1\n");

  const auto why_not = [&](const std::vector<std::vector<int>>& layers) {
    return refusal([&] { complete_split(costs, request, layers); });
  };
  EXPECT_PRED2(contains, why_not({{3}, {1}, {1}}), "3 stage(s) of 1 chunk(s), but the request has 2 of 1");
  EXPECT_PRED2(contains, why_not({{3}, {1}}), "4 body layers in all, but the model has 5");
  EXPECT_PRED2(contains, why_not({}), "stages");
  EXPECT_PRED2(contains, refusal([] { export_plan({}, Framework::mindformers); }), "stages");
  EXPECT_PRED2(contains,
               refusal([] { export_plan({{{1, 1}, {1, 1}}, Schedule::interleaved, 2}, Framework::vllm); }),
               "vLLM takes one chunk");
}

TEST(Partitioner, NamesTheStageThatIsShort) {
  const LayerCosts costs{
      .layers = {{.count = 3, .parameter_memory = 10}, {.kind = LayerKind::tail, .parameter_memory = 70}}};
  EXPECT_EQ(why_none_fits({costs, {std::vector<StageHardware>(3, {.memory_limit = 50})}}),
            "no plan fits in memory: at best, stage 2 is short by 20 MB, with a limit of 50 MB.\n"
            "The least memory limit that would do is 70 MB.");
  const PlanRequest unequal{{{.memory_limit = 1e30}, {.memory_limit = 9}, {}}};
  EXPECT_PRED2(contains, why_none_fits({costs, unequal}), "stage 1 is short by 1 MB");
}

TEST(Partitioner, ProvesTheBestPlanForLlama70bOnSixteenStages) {
  const auto path = public_costs("llama70b_16_stages.json");
  if (!path) GTEST_SKIP() << no_public_costs;
  const Problem problem{load_layer_costs(*path),
                        {std::vector<StageHardware>(16, {.memory_limit = 53000}), Schedule::one_f_one_b, 16}};
  const PlanChoice choice = choose_plan(problem.costs, problem.request);
  expect_allowed_and_as_predicted(problem, choice);
  EXPECT_EQ(choice.prediction.step_time, 107460);
  EXPECT_EQ(choice.even_step_time.value_or(0), 108270);
  EXPECT_TRUE(choice.proven_best);
}

TEST(Partitioner, PlansTheOtherPublicFiles) {
  for (const auto& [name, limit] :
       {std::pair("llama2_70b.json", 56000), {"fixture_profile_multi_group.json", 2000}}) {
    const auto path = public_costs(name);
    if (!path) GTEST_SKIP() << no_public_costs;
    const Problem problem{
        load_layer_costs(*path),
        {std::vector<StageHardware>(8, {.memory_limit = limit}), Schedule::one_f_one_b, 32}};
    const PlanChoice choice = choose_plan(problem.costs, problem.request);
    expect_allowed_and_as_predicted(problem, choice);
    EXPECT_TRUE(choice.proven_best && choice.prediction.step_time < choice.even_step_time.value_or(0));
    EXPECT_TRUE(parse_layer_costs(to_json(problem.costs)) == problem.costs);
  }
}

}  // namespace
}  // namespace collectives::pipeline::test
