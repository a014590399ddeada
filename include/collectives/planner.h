// Predicts how long a plan takes, and finds the quickest one. Link to collectives::pipeline.
//
// Times are in ms and memory in MB. The same arguments always give the same answer.
#pragma once

#include <collectives/layer_costs.h>
#include <collectives/plan.h>

#include <optional>
#include <string>
#include <vector>

namespace collectives::pipeline {

struct StageHardware {
  /// Layers take their listed times divided by this.
  double speed = 1;
  std::optional<double> memory_limit{};
  /// Of the link to the next stage, or from the last stage to the first.
  double link_latency = 0;
  /// In GB/s. The default is no limit.
  std::optional<double> link_bandwidth{};
};

/// What a step of a forward-only plan is. A training step is always one Pipeline::run().
enum class Objective {
  /// One lap of all micro-batches in a stream, where each is submitted again when its result arrives.
  throughput,
  /// One Pipeline::run(), from the first input to the last result.
  latency,
};

struct PlanRequest {
  std::vector<StageHardware> stages{};
  Schedule schedule = Schedule::forward_only;
  int micro_batches = 1;
  /// On each stage. Only Schedule::interleaved takes more than one.
  int chunks = 1;
  Objective objective = Objective::throughput;
};

struct StagePrediction {
  /// For one micro-batch, through all of the stage's layers. The backward time includes the weights' part.
  double forward_time = 0;
  double backward_time = 0;
  /// The share of the step in which it does not compute, from 0 to 1.
  double bubble = 0;
  /// At its peak.
  double memory = 0;
  /// Whether that is within the stage's limit, allowing for rounding.
  bool fits = true;
};

struct Prediction {
  double step_time = 0;
  std::vector<StagePrediction> stages{};
};

struct PlanChoice {
  Plan plan{};
  Prediction prediction{};
  /// No plan that fits is quicker than `lower_bound`. If this one is proven best, that is its step time.
  bool proven_best = false;
  double lower_bound = 0;
  /// That of split_evenly() with the least recompute that fits. Unset if none fits.
  std::optional<double> even_step_time{};
};

/// Chooses the split and each layer's recompute mode, for up to 1000 body layers. If nothing fits, throws
/// `unavailable`, naming the stage that is short and the least memory that would do.
PlanChoice choose_plan(const LayerCosts& costs, const PlanRequest& request);

/// Like choose_plan(), but keeps a split that is shaped like Plan::layers, and so gives no lower bound. If
/// some stage cannot fit, every stage gets the least memory that recompute allows; see StagePrediction::fits.
PlanChoice complete_split(const LayerCosts& costs, const PlanRequest& request,
                          const std::vector<std::vector<int>>& layers);

/// Times the steps that a Pipeline would take. `stages` is empty or has an entry for each of the plan's.
/// A stage that is over its memory limit is reported, and is no error.
Prediction simulate(const LayerCosts& costs, const Plan& plan, const std::vector<StageHardware>& stages = {},
                    Objective objective = Objective::throughput);

/// The same step as an SVG picture, with a row for each stage.
std::string draw_timeline(const LayerCosts& costs, const Plan& plan,
                          const std::vector<StageHardware>& stages = {},
                          Objective objective = Objective::throughput);

enum class Framework { vllm, mindformers };

struct ExportedPlan {
  /// Whole lines: a variable for vLLM, and YAML for MindFormers.
  std::string text{};
  /// Where those settings only come close to the plan.
  std::vector<std::string> notes{};
};

/// The split, and for MindFormers the recompute, as that framework's settings. Throws `invalid_argument` if
/// the plan is invalid, or the framework cannot run its split.
ExportedPlan export_plan(const Plan& plan, Framework framework);

}  // namespace collectives::pipeline
