#include "planner/frontiers.h"

#include <algorithm>

namespace collectives::detail {
namespace {

using FrontierPoints = std::vector<Frontier::Point>;

/// `sorted` is in the order of memory.
FrontierPoints unbeaten_points(const FrontierPoints& sorted) {
  constexpr double rounding = 1e-13;
  FrontierPoints kept;
  for (const Frontier::Point& point : sorted) {
    if (!kept.empty()) {
      const RecomputeTotal& last = kept.back().total;
      if (point.total.backward >= last.backward * (1 - rounding)) continue;
      if (point.total.activations <= last.activations) kept.pop_back();
    }
    kept.push_back(point);
  }
  return kept;
}

/// Keeps both ends, and points between them that are evenly spaced in time.
void thin_frontier(Frontier& frontier, std::size_t most_points) {
  const FrontierPoints& points = frontier.points;
  const double gap =
      (points.front().total.backward - points.back().total.backward) / static_cast<double>(most_points - 1);
  FrontierPoints kept = {points.front()};
  for (const Frontier::Point& point : points) {
    if (kept.back().total.backward - point.total.backward > gap || &point == &points.back()) {
      kept.push_back(point);
    }
  }
  frontier.points = std::move(kept);
  frontier.lost_time += gap;
}

}  // namespace

Frontiers::Frontiers(const std::vector<BodyLayer>& body, bool memory_counts, std::int64_t room)
    : all_{Frontier{FrontierPoints(1)}}, known_(body.size() + 1, {&all_.front()}) {
  for (const BodyLayer& layer : body) {
    const std::vector<ModeCost> modes =
        memory_counts ? layer.modes : std::vector{std::ranges::min(layer.modes, {}, &ModeCost::backward)};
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
  points.reserve(shorter.points.size() * classes_[layer_class].size());
  for (const ModeCost& cost : classes_[layer_class]) {
    const auto sorted = std::ssize(points);
    for (int rest = 0; const Frontier::Point& point : shorter.points) {
      points.push_back({{point.total.backward + cost.backward, point.total.activations + cost.activations},
                        cost.mode,
                        rest++});
    }
    std::ranges::inplace_merge(points, points.begin() + sorted, {},
                               [](const Frontier::Point& point) { return point.total.activations; });
  }
  Frontier frontier{unbeaten_points(points), shorter.lost_time, &shorter};
  if (frontier.points.size() > most_points_) thin_frontier(frontier, most_points_);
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
