// The recompute choices worth making for a run of body layers: those that no other beats in memory, in
// backward time and in the time that Schedule::zero_bubble puts off. The two times count separately, because
// a chain of steps may have more of either.
#pragma once

#include <deque>
#include <map>

#include "planner/layer_table.h"

namespace collectives::detail {

struct Frontier {
  struct Point {
    RecomputeTotal total;
    /// The last layer's mode, and the point of `shorter` that the layers before it take.
    pipeline::Recompute mode = pipeline::Recompute::none;
    int rest = 0;
    /// Of the points up to this one, that with the least time in all.
    int quickest = 0;
  };

  /// From the least memory to the most. If nothing is put off, each is quicker than the one before.
  std::vector<Point> points;
  /// 0 unless points were left out. Any choice has a point with at most this much more backward time, and no
  /// more of the rest.
  double lost_time = 0;
  /// Of any choice.
  double least_backward = 0;
  const Frontier* shorter = nullptr;
  /// By the class of the next layer.
  std::map<int, Frontier*> longer{};
};

/// The times of some choices, to tell whether any of them is as quick as another in both.
class QuickestTimes {
 public:
  /// `slack` is how much more backward time counts as no more.
  bool beat(const RecomputeTotal& other, double slack = 0) const;
  /// These do not beat `total`.
  void add(const RecomputeTotal& total);

 private:
  /// With rising backward_weights, and so with falling backward.
  std::vector<RecomputeTotal> unbeaten_;
};

/// Makes frontiers as they are asked for. Runs of layers that cost the same share one.
class Frontiers {
 public:
  /// Where memory does not count, each has only its quickest modes. `room` is for the points of all.
  Frontiers(const std::vector<BodyLayer>& body, bool memory_counts, std::int64_t room);

  const Frontier& of(int begin, int end);
  /// The layers' modes at a point. Among layers that cost the same, the earlier ones recompute more.
  std::vector<pipeline::Recompute> modes(int begin, int end, int point);

 private:
  Frontier extended(const Frontier& shorter, int layer_class) const;

  std::vector<std::vector<ModeCost>> classes_;
  std::vector<int> class_of_;
  std::size_t most_points_ = 0;
  std::deque<Frontier> all_;
  /// By first layer and then by length.
  std::vector<std::vector<Frontier*>> known_;
};

}  // namespace collectives::detail
