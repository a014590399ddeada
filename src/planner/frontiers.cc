#include "planner/frontiers.h"

#include <algorithm>
#include <iterator>

namespace collectives::detail {
namespace {

using FrontierPoints = std::vector<Frontier::Point>;

constexpr double sum_rounding = 1e-13;

double memory_of_point(const Frontier::Point& point) { return point.total.activations; }

bool is_as_quick(const RecomputeTotal& one, const RecomputeTotal& other) {
  return one.backward <= other.backward && one.backward_weights <= other.backward_weights;
}

/// Of modes that are equally quick, the first.
std::vector<ModeCost> quickest_modes(const std::vector<ModeCost>& modes) {
  std::vector<ModeCost> kept;
  for (const ModeCost& cost : modes) {
    if (std::ranges::any_of(kept, [&](const ModeCost& old) { return is_as_quick(old.total, cost.total); }))
      continue;
    std::erase_if(kept, [&](const ModeCost& old) { return is_as_quick(cost.total, old.total); });
    kept.push_back(cost);
  }
  return kept;
}

/// `sorted` is in the order of memory. `slack` is as in QuickestTimes::beat().
FrontierPoints unbeaten_points(const FrontierPoints& sorted, double slack) {
  FrontierPoints kept;
  QuickestTimes times;
  for (const Frontier::Point& point : sorted) {
    if (times.beat(point.total, slack)) continue;
    while (!kept.empty() && point.total.activations <= kept.back().total.activations &&
           is_as_quick(point.total, kept.back().total)) {
      kept.pop_back();
    }
    times.add(point.total);
    kept.push_back(point);
  }
  return kept;
}

/// The leanest point, the quickest, and those between them that are evenly spaced in their whole time.
FrontierPoints spaced_points(const FrontierPoints& points, std::size_t most_points) {
  const auto quickest =
      std::ranges::min_element(points, {}, [](const auto& point) { return point.total.time(); });
  const double gap =
      (points.front().total.time() - quickest->total.time()) / static_cast<double>(most_points - 1);
  FrontierPoints kept = {points.front()};
  for (const Frontier::Point& point : points) {
    if (kept.back().total.time() - point.total.time() > gap || &point == &*quickest) kept.push_back(point);
  }
  return kept;
}

/// Keeps up to `most_points` that bound the lost time, and as many that make good plans. If nothing is put
/// off, those are the same.
void thin_frontier(Frontier& frontier, std::size_t most_points) {
  const FrontierPoints& points = frontier.points;
  const auto [least, most] =
      std::ranges::minmax(points, {}, [](const auto& point) { return point.total.backward; });
  const double range = most.total.backward - least.total.backward;
  double gap = range / static_cast<double>(most_points - 1);
  FrontierPoints covering = unbeaten_points(points, gap);
  while (covering.size() > most_points && gap < range) {
    gap *= 4;
    covering = unbeaten_points(points, gap);
  }
  if (covering.size() > most_points) {
    // These trade memory for the time that is put off, which no gap in backward time makes up for.
    covering.clear();
    gap = unbounded;
  }
  FrontierPoints both;
  std::ranges::merge(covering, spaced_points(points, most_points), std::back_inserter(both), {},
                     memory_of_point, memory_of_point);
  frontier.points = unbeaten_points(both, 0);
  frontier.lost_time += gap;
}

void mark_quickest_points(FrontierPoints& points) {
  int quickest = 0;
  for (int index = 0; index < std::ssize(points); ++index) {
    if (points[index].total.time() <= points[quickest].total.time()) quickest = index;
    points[index].quickest = quickest;
  }
}

}  // namespace

bool QuickestTimes::beat(const RecomputeTotal& other, double slack) const {
  const auto later = std::ranges::upper_bound(unbeaten_, other.backward_weights * (1 + sum_rounding), {},
                                              &RecomputeTotal::backward_weights);
  return later != unbeaten_.begin() &&
         std::prev(later)->backward * (1 - sum_rounding) <= other.backward + slack;
}

void QuickestTimes::add(const RecomputeTotal& total) {
  const auto first =
      std::ranges::lower_bound(unbeaten_, total.backward_weights, {}, &RecomputeTotal::backward_weights);
  const auto last =
      std::find_if(first, unbeaten_.end(), [&](const auto& old) { return !is_as_quick(total, old); });
  unbeaten_.insert(unbeaten_.erase(first, last), total);
}

Frontiers::Frontiers(const std::vector<BodyLayer>& body, bool memory_counts, std::int64_t room)
    : all_{Frontier{FrontierPoints(1)}}, known_(body.size() + 1, {&all_.front()}) {
  for (const BodyLayer& layer : body) {
    const std::vector<ModeCost> modes = memory_counts ? layer.modes : quickest_modes(layer.modes);
    class_of_.push_back(static_cast<int>(std::ranges::find(classes_, modes) - classes_.begin()));
    if (class_of_.back() == std::ssize(classes_)) classes_.push_back(modes);
  }
  const std::int64_t layers = std::ssize(body);
  const std::int64_t runs = 1 + (classes_.size() > 1 ? layers * layers / 2 : layers);
  most_points_ = std::max<std::int64_t>(room / runs, 4);
}

const Frontier& Frontiers::of(int begin, int end) {
  std::vector<Frontier*>& known = known_[begin];
  while (std::ssize(known) <= end - begin) {
    const int layer_class = class_of_[begin + known.size() - 1];
    Frontier*& longer = known.back()->longer[layer_class];
    if (longer == nullptr) longer = &all_.emplace_back(extended(*known.back(), layer_class));
    known.push_back(longer);
  }
  return *known[end - begin];
}

Frontier Frontiers::extended(const Frontier& shorter, int layer_class) const {
  FrontierPoints points;
  double least_backward = unbounded;
  points.reserve(shorter.points.size() * classes_[layer_class].size());
  for (const ModeCost& cost : classes_[layer_class]) {
    least_backward = std::min(least_backward, shorter.least_backward + cost.total.backward);
    const auto sorted = std::ssize(points);
    for (int rest = 0; const Frontier::Point& point : shorter.points) {
      points.push_back({point.total + cost.total, cost.mode, rest++});
    }
    std::ranges::inplace_merge(points, points.begin() + sorted, {}, memory_of_point);
  }
  Frontier frontier{unbeaten_points(points, 0), shorter.lost_time, least_backward, &shorter};
  if (frontier.points.size() > most_points_) thin_frontier(frontier, most_points_);
  mark_quickest_points(frontier.points);
  frontier.points.shrink_to_fit();
  return frontier;
}

std::vector<pipeline::Recompute> Frontiers::modes(int begin, int end, int point) {
  std::map<int, std::vector<pipeline::Recompute>> by_class;
  const Frontier* frontier = &of(begin, end);
  for (int layer = end - 1; layer >= begin; --layer, frontier = frontier->shorter) {
    by_class[class_of_[layer]].push_back(frontier->points[point].mode);
    point = frontier->points[point].rest;
  }
  for (auto& [layer_class, taken] : by_class) std::ranges::sort(taken);
  std::vector<pipeline::Recompute> list;
  for (int layer = begin; layer < end; ++layer) {
    std::vector<pipeline::Recompute>& taken = by_class[class_of_[layer]];
    list.push_back(taken.back());
    taken.pop_back();
  }
  return list;
}

}  // namespace collectives::detail
