// The plans that a search chooses among, and what it minimises.
#pragma once

#include <optional>

#include "planner/frontiers.h"
#include "planner/simulator.h"

namespace collectives::detail {

/// What one part runs.
struct PartChoice {
  int part = 0;
  int begin = 0;
  int end = 0;
  /// In the frontier of those layers.
  int point = 0;
  PartLoad load{};
};

struct Candidate {
  std::vector<int> ends{};
  std::vector<int> points{};
  PartLoads loads{};
  /// Unbounded if it is not allowed.
  double value = unbounded;
};

enum class SearchGoal {
  /// The step time, among plans that fit.
  time,
  /// What the least memory limit would have to be, if all limits rose or fell together.
  memory,
};

class SplitSpace {
 public:
  /// All of these must outlive it. The memory goal needs a limit on some stage.
  SplitSpace(SearchGoal goal, const pipeline::PlanRequest& request, const LayerTable& table,
             const Simulator& simulator, Frontiers& frontiers);

  const LayerTable& table() const { return table_; }
  /// A value below which there is no reason to search.
  double good_enough() const {
    return goal_ == SearchGoal::memory ? least_limit_ * (1 + planning_tolerance) : 0;
  }
  /// About what evaluating a candidate costs, in simple operations.
  std::int64_t effort() const;

  /// That split with the least recompute that fits.
  Candidate complete(std::vector<int> ends);
  /// Whether that is only a good guess at the split's best recompute.
  bool completes_by_guess() const { return request_.chunks > 1 || defers_weights(); }
  double value(const PartLoads& loads) const;
  /// Among candidates of one value, the one for which this is less has its stages more alike.
  double unevenness(const PartLoads& loads) const;

  /// The one that is furthest over its limit, or else closest to it.
  int fullest_stage(const PartLoads& loads) const;
  /// A sum that is at most value() for all loads that block wherever these do, and equals it for these.
  LoadSum deciding_sum(const PartLoads& loads) const;
  /// A sum that is above 0 for these loads and for no allowed ones, if these are not allowed.
  std::optional<LoadSum> broken_limit(const PartLoads& loads) const;

  /// What the part does to the value by itself, at the very least. It grows with the layers.
  double floor(int part, int begin, int end);
  /// Adds the choices for those layers that can be in a best plan, whose value is at most `most`. Returns by
  /// what share, at most, a choice that was left out beats one that was not.
  double add_choices(int part, int begin, int end, double most, std::vector<PartChoice>& choices);
  /// No candidate has a lower value.
  double simple_bound();

  /// The split whose worst part, taken by itself, is the least bad. Empty if some part can never fit.
  std::vector<int> balanced_ends();
  /// Whether that split is sure to be the best.
  bool balanced_is_best() const { return goal_ == SearchGoal::memory && request_.chunks == 1; }

  pipeline::Plan to_plan(const Candidate& candidate);

 private:
  bool defers_weights() const { return request_.schedule == pipeline::Schedule::zero_bubble; }
  PartLoad load_at(int part, int begin, int end, int point);
  int quickest_point(int begin, int end);
  /// The last and the quickest point at which the part would fit if it had its stage to itself, or -1.
  int last_fitting_point(int part, int begin, int end);
  int quickest_fitting_point(int part, int begin, int end);
  double own_memory(int part, const PartLoad& load) const;
  double work(const PartLoad& load) const {
    return request_.micro_batches * (load.forward + load.backward + load.backward_weights);
  }
  double memory_value(int stage, const PartLoads& loads) const;
  bool fits(int stage, const PartLoads& loads) const;
  void set_point(Candidate& candidate, int part, int point);
  bool make_room(Candidate& candidate, int stage);
  void use_spare_room(Candidate& candidate, int stage);

  SearchGoal goal_;
  const pipeline::PlanRequest& request_;
  const LayerTable& table_;
  const Simulator& simulator_;
  Frontiers& frontiers_;
  /// By stage, with the tolerance.
  std::vector<double> limits_;
  /// By stage: the least limit less its own.
  std::vector<double> handicaps_;
  double least_limit_ = unbounded;
  /// Entry i is the least backward time of the body layers before layer i.
  std::vector<double> quickest_before_ = {0};
};

}  // namespace collectives::detail
