// The recompute choices worth making for a run of body layers: those that no other beats in both backward
// time and memory.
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
  };

  /// From the least memory to the least time.
  std::vector<Point> points;
  /// 0 unless points were left out. Any choice has a point with no more memory and at most this much more
  /// time.
  double lost_time = 0;
  const Frontier* shorter = nullptr;
  /// By the class of the next layer.
  std::map<int, Frontier*> longer{};
};

/// Makes frontiers as they are asked for. Runs of layers that cost the same share one.
class Frontiers {
 public:
  /// Where memory does not count, each has only its quickest point. `room` is for the points of all.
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
