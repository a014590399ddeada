#include "planner/partition.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/errors.h"
#include "planner/cost_fields.h"
#include "planner/exact_search.h"
#include "planner/local_search.h"
#include "planner/prediction.h"

namespace collectives::detail {
namespace {

/// The tables grow with the square of it.
constexpr int most_planned_layers = 1000;
/// Of a micro-batch through a chunk, in one step. Their step lists take about a second and 200 MB to make.
constexpr int most_planned_passes = 1 << 18;
/// Fitting a stage's chunks into its memory grows with the cube of their number, and took over 10 s for 500.
constexpr int most_fitted_chunks = 64;
constexpr int bound_bisections = 10;

struct SearchResult {
  Candidate best;
  bool is_proven = false;
  double lower_bound = 0;
};

SearchResult search_from(SplitSpace& space, Candidate start, std::int64_t effort) {
  Candidate best = descend(space, std::move(start), effort);
  if (best.value <= space.good_enough() || space.balanced_is_best()) return {best, true, best.value};

  ExactSearch exact(space, best, false);
  bool is_done = exact.rule_out_below(unbounded, effort / 4);
  const double simple_bound = space.simple_bound();
  double low = simple_bound;
  if (!is_done) {
    best = descend(space, wander(space, best, effort), effort / 4);
    low = std::max(low, exact.blend_bounds(effort));
    is_done = exact.rule_out_below(unbounded, effort);
  }
  // A target further below the best is easier to rule out.
  double high = best.value;
  for (int round = 0; !is_done && round < bound_bisections; ++round) {
    const double target = (low + std::min(high, best.value)) / 2;
    (exact.rule_out_below(target, effort / 16) ? low : high) = target;
    is_done = low >= best.value;
  }
  low = std::max(simple_bound, (is_done ? best.value : low) / (1 + exact.lost_share()));
  best = descend(space, std::move(best), effort / 4);
  return {best, low >= best.value * (1 - planning_tolerance), low};
}

bool has_memory_limit(const pipeline::PlanRequest& request) {
  return std::ranges::any_of(request.stages,
                             [](const auto& stage) { return stage.memory_limit.has_value(); });
}

/// Zero-bubble's frontiers keep twice the points when they are thinned, and take several passes to thin. With
/// all the room, 1000 layers of five modes took 13 s.
std::int64_t frontier_room(const pipeline::PlanRequest& request, const SearchLimits& limits) {
  return limits.frontier_points / (request.schedule == pipeline::Schedule::zero_bubble ? 3 : 1);
}

/// A limit that is checked against figures that nobody gave would only seem to hold.
void check_memory_figures(const pipeline::LayerCosts& costs, const pipeline::PlanRequest& request) {
  for (const pipeline::LayerCost& layer : costs.layers) {
    const bool lacks_activations = request.schedule != pipeline::Schedule::forward_only &&
                                   layer.kind == pipeline::LayerKind::body && !layer.activation_memory &&
                                   layer.recompute.empty();
    if (layer.parameter_memory && !lacks_activations) continue;
    throw_invalid(
        "{} is missing, but a memory limit needs it; add it, analyze a PyTorch trace that was recorded with "
        "profile_memory=True and record_shapes=True, or plan without a limit",
        field_of_layer(layer.parameter_memory ? mode_fields[0].memory : "memory_parameter", layer.name));
  }
}

LayerTable plannable_table(const pipeline::LayerCosts& costs, const pipeline::PlanRequest& request) {
  LayerTable table(costs, request);
  if (table.layers() > most_planned_layers) {
    throw_invalid("the model has {} body layers, but at most {} can be planned; group them", table.layers(),
                  most_planned_layers);
  }
  int needed = 0;
  for (int part = 0; part < table.parts(); ++part) needed += table.fewest_layers(part);
  if (needed > table.layers()) {
    const int chunks = table.parts() / table.stages();
    throw_invalid("{} body layers cannot be split over {} stages{}, since each needs a layer; use fewer",
                  table.layers(), table.stages(), chunks > 1 ? fmt::format(" of {} chunks", chunks) : "");
  }
  if (const int most = most_planned_passes / table.parts();
      request.micro_batches > most && !is_stream(request)) {
    throw_invalid(
        "{} micro-batches are too many to plan: stages x chunks x micro-batches must be at most {}. Plan for "
        "{} "
        "or fewer, and then set micro_batches in the plan",
        request.micro_batches, most_planned_passes, most);
  }
  if (request.chunks > most_fitted_chunks && has_memory_limit(request)) {
    throw_invalid("{} chunks on a stage are too many to plan under a memory limit; use at most {}",
                  request.chunks, most_fitted_chunks);
  }
  return table;
}

/// Rounded up, so that it can be given as a limit.
std::string format_megabytes(double memory) {
  return fmt::format("{:.15g} MB", std::ceil(memory * 1000 * (1 - planning_tolerance / 100)) / 1000);
}

class Partitioner {
 public:
  Partitioner(const pipeline::LayerCosts& costs, const pipeline::PlanRequest& request,
              const SearchLimits& limits)
      : request_(request),
        effort_(limits.effort),
        table_(plannable_table(costs, request)),
        frontiers_(table_.body(), has_memory_limit(request), frontier_room(request, limits)),
        simulator_(request),
        time_(SearchGoal::time, request, table_, simulator_, frontiers_),
        memory_(SearchGoal::memory, request, table_, simulator_, frontiers_) {
    if (has_memory_limit(request)) check_memory_figures(costs, request);
    if (table_.layers() >= table_.parts()) even_ = with_best_recompute(even_ends());
  }

  pipeline::PlanChoice choose() {
    Candidate start = even_;
    if (std::vector<int> ends = time_.balanced_ends(); !ends.empty()) {
      Candidate balanced = time_.complete(std::move(ends));
      if (balanced.value < start.value * (1 - planning_tolerance)) start = std::move(balanced);
    }
    if (start.value == unbounded) start = leanest();
    SearchResult result = search_from(time_, std::move(start), effort_);
    // Rounding must not make it look worse.
    if (even_.value < result.best.value) result.best = even_;

    pipeline::PlanChoice choice = describe(result.best);
    choice.proven_best = result.is_proven;
    choice.lower_bound = result.is_proven ? choice.prediction.step_time : result.lower_bound;
    if (choice.even_step_time) {
      choice.even_step_time = std::max(*choice.even_step_time, choice.prediction.step_time);
    }
    return choice;
  }

  pipeline::PlanChoice complete(const std::vector<std::vector<int>>& layers) {
    std::vector<int> ends = part_ends(layers);
    if (ends.back() != table_.layers()) {
      throw_invalid("the split has {} body layers in all, but the model has {}", ends.back(),
                    table_.layers());
    }
    const Candidate fitting = with_best_recompute(ends);
    return describe(fitting.value == unbounded ? memory_.complete(std::move(ends)) : fitting);
  }

 private:
  std::vector<int> even_ends() const {
    return part_ends(pipeline::split_evenly(table_.layers(), table_.stages(), request_.chunks));
  }

  Candidate with_best_recompute(std::vector<int> ends) {
    Candidate candidate = time_.complete(std::move(ends));
    if (time_.completes_by_guess() && candidate.value != unbounded) {
      ExactSearch(time_, candidate, true).rule_out_below(unbounded, effort_ / 4);
    }
    return candidate;
  }

  /// A plan that fits, found by looking at memory alone.
  Candidate leanest() {
    const SearchResult result = search_from(memory_, memory_.complete(memory_.balanced_ends()), effort_ / 2);
    Candidate fitting = time_.complete(result.best.ends);
    if (fitting.value == unbounded) refuse(result);
    return fitting;
  }

  [[noreturn]] void refuse(const SearchResult& least) const {
    const int worst = memory_.fullest_stage(least.best.loads);
    const double need = simulator_.peak_memory(worst, least.best.loads);
    const double limit = request_.stages[worst].memory_limit.value_or(unbounded);
    const bool has_one_limit =
        std::ranges::count(request_.stages, limit, &pipeline::StageHardware::memory_limit) == table_.stages();
    const std::string lack = format_megabytes(need - limit);
    throw_error(ErrorCode::unavailable,
                "{} in memory: at best, stage {} is short by {}, with a limit of {}.\nThe least {} "
                "{} is {}.",
                least.is_proven ? "no plan fits" : "the search found no plan that fits", worst, lack,
                format_megabytes(limit),
                has_one_limit ? "memory limit" : "rise in every stage's memory limit",
                least.is_proven ? "that would do" : "that the search found",
                has_one_limit ? format_megabytes(need) : lack);
  }

  pipeline::Prediction predict(const pipeline::Plan& plan) const {
    return predict_plan(plan, request_, table_, simulator_);
  }

  pipeline::PlanChoice describe(const Candidate& candidate) {
    pipeline::PlanChoice choice{.plan = time_.to_plan(candidate)};
    choice.prediction = predict(choice.plan);
    if (even_.value != unbounded) choice.even_step_time = predict(time_.to_plan(even_)).step_time;
    return choice;
  }

  const pipeline::PlanRequest& request_;
  std::int64_t effort_;
  LayerTable table_;
  Frontiers frontiers_;
  Simulator simulator_;
  SplitSpace time_;
  SplitSpace memory_;
  Candidate even_;
};

}  // namespace

pipeline::PlanChoice partition(const pipeline::LayerCosts& costs, const pipeline::PlanRequest& request,
                               const SearchLimits& limits) {
  return Partitioner(costs, request, limits).choose();
}

}  // namespace collectives::detail

namespace collectives::pipeline {

PlanChoice complete_split(const LayerCosts& costs, const PlanRequest& request,
                          const std::vector<std::vector<int>>& layers) {
  validate(Plan{layers, request.schedule, request.micro_batches});
  if (layers.size() != request.stages.size() || std::ssize(layers[0]) != request.chunks) {
    detail::throw_invalid("the split has {} stage(s) of {} chunk(s), but the request has {} of {}",
                          layers.size(), layers[0].size(), request.stages.size(), request.chunks);
  }
  return detail::Partitioner(costs, request, {}).complete(layers);
}

}  // namespace collectives::pipeline
