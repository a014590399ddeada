// Branch and bound over what each part runs.
//
// A plan is a path through the parts' choices. For any one LoadSum, two sweeps give the least sum of the
// paths through each choice, and a choice goes if that is not below the target. Simulating a path that
// remains gives another sum to try. When no sum rules out any more, the choices of one part are divided in
// two.
#pragma once

#include <list>

#include "planner/split_space.h"

namespace collectives::detail {

class ExactSearch {
 public:
  /// The search replaces `best`, which is allowed, whenever it finds better.
  /// With `keeps_split` it chooses only what to recompute.
  ExactSearch(SplitSpace& space, Candidate& best, bool keeps_split);

  /// Returns whether, within `effort`, it showed that no candidate is below both `target` and the best.
  bool rule_out_below(double target, std::int64_t effort);
  /// Returns a value that no candidate is below. Later searches use the blend of sums that shows it.
  double blend_bounds(std::int64_t effort);
  /// What it shows holds of the frontiers' points. Other choices may be quicker by this share.
  double lost_share() const { return lost_share_; }

 private:
  /// Indices of choices_, ascending.
  using Open = std::vector<int>;

  struct Bound {
    LoadSum sum;
    /// Whether it must be at most 0, rather than below the target.
    bool is_limit = false;
  };

  bool list_choices(bool keeps_split);
  void add_first_bounds();
  Bound deciding_bound(PartLoads loads);
  bool apply(const Bound& bound, Open& open);
  void narrow(Open& open);
  PartLoads least_loads(const Open& open) const;
  std::vector<int> cheapest_path(const Open& open, const std::vector<double>& costs);
  Open all_choices() const;
  Bound try_path(const std::vector<int>& path);
  void branch(const Open& open, const std::vector<int>& path, const LoadSum& sum,
              std::vector<Open>& stack) const;

  std::size_t start_of(const PartChoice& choice) const { return choice.part * positions_ + choice.begin; }
  std::size_t end_of(const PartChoice& choice) const { return (choice.part + 1) * positions_ + choice.end; }
  double threshold() const { return std::min(target_, best_.value * (1 - planning_tolerance)); }

  SplitSpace& space_;
  Candidate& best_;
  int parts_;
  std::size_t positions_;
  double target_ = unbounded;
  std::int64_t effort_left_ = 0;
  double lost_share_ = 0;
  /// In the order of their parts. Empty if they are too many.
  std::vector<PartChoice> choices_;
  std::vector<bool> always_blocks_;
  /// The one that last ruled something out comes first.
  std::list<Bound> bounds_;
  std::optional<Bound> blended_;
  /// By part and layer: the least sum from the start to there, and from there to the end.
  std::vector<double> before_;
  std::vector<double> after_;
  /// By choice.
  std::vector<double> terms_;
  std::vector<double> worst_sums_;
};

}  // namespace collectives::detail
