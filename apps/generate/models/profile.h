// Times a decode step on every stage, and plans the split from that.
#pragma once

#include <collectives/plan.h>

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "base/clock.h"
#include "models/llama_stage.h"

namespace collectives::detail {

/// The decode step that a plan is for, and how freely it may be chosen. The same on every stage.
struct PlanGoal {
  /// The micro-batches that have sequences to carry.
  std::uint32_t lanes = 1;
  std::uint32_t position = 0;
  /// Whether a much slower stage may shed layers for as long as the others have memory. Otherwise no stage
  /// gets much larger than the largest is now.
  std::uint32_t may_fill_memory = 0;
};

/// These follow one pass that is not counted, since it touches new pages.
inline constexpr std::size_t profile_passes = 5;

/// What one stage has measured, for one micro-batch.
struct StageProfile {
  std::chrono::nanoseconds embedding{};
  /// Of one layer.
  std::chrono::nanoseconds decoder{};
  std::chrono::nanoseconds output{};
  /// By what share each pass took longer than those typical times.
  std::array<double, profile_passes> lags{};
  /// Of a small message.
  std::chrono::nanoseconds latency{};
  /// What its layers could take in all.
  std::uint64_t room_bytes = 0;
};

struct Forecast {
  /// The time between two tokens of a sequence.
  double step_seconds = 0;
  /// By stage. The fastest has 1.
  std::vector<double> speeds{};
};

struct MeasuredPlan {
  pipeline::Plan plan;
  Forecast forecast;
};

/// `current` is what the profiles were taken with. It stays unless another split is clearly quicker.
MeasuredPlan plan_from_profiles(const LlamaFiles& model, const BatchLimits& limits,
                                const pipeline::Plan& current, std::span<const StageProfile> profiles,
                                const PlanGoal& goal);

/// Every rank calls this, with a stage of one rank that has loaded `current` and has a decoder layer, and
/// gets the same answer. What it leaves in the caches of keys and values is written again before it is read.
MeasuredPlan profile_and_plan(GroupCoordinator& group, const LlamaFiles& model, LlamaStage& stage,
                              const pipeline::Plan& current, const PlanGoal& goal,
                              const std::function<TimePoint()>& now);

}  // namespace collectives::detail
