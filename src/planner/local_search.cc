#include "planner/local_search.h"

#include <algorithm>
#include <random>
#include <utility>

namespace collectives::detail {
namespace {

/// `from` gets a layer fewer and `to` one more, and the parts between them slide along.
Candidate with_layer_moved(SplitSpace& space, const Candidate& start, int from, int to) {
  if (start.ends[from] - (from == 0 ? 0 : start.ends[from - 1]) <= space.table().fewest_layers(from))
    return {};
  std::vector<int> ends = start.ends;
  for (int part = std::min(from, to); part < std::max(from, to); ++part) ends[part] += from < to ? -1 : 1;
  return space.complete(std::move(ends));
}

}  // namespace

Candidate descend(SplitSpace& space, Candidate start, std::int64_t effort) {
  const int parts = space.table().parts();
  std::int64_t tries = effort / space.effort();
  double least = start.value;
  for (bool improved = true; std::exchange(improved, false);) {
    for (int distance = 1; distance < parts; ++distance) {
      for (int from = 0; from < parts; ++from) {
        if (--tries < 0) return start;
        Candidate next = with_layer_moved(space, start, from, (from + distance) % parts);
        if (next.value > least * (1 + planning_tolerance / 100)) continue;
        if (next.value >= least * (1 - planning_tolerance) &&
            space.unevenness(next.loads) >= space.unevenness(start.loads) * (1 - planning_tolerance)) {
          continue;
        }
        least = std::min(least, next.value);
        start = std::move(next);
        improved = true;
      }
    }
  }
  return start;
}

Candidate wander(SplitSpace& space, Candidate start, std::int64_t effort) {
  constexpr int rounds = 4;
  const int parts = space.table().parts();
  const std::int64_t tries = std::min(effort / space.effort() / rounds, std::int64_t{200} * parts * parts);
  // The standard fixes this engine's numbers, but not those of its distributions.
  std::minstd_rand random(1);
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  Candidate best = std::move(start);
  double boldness = 0.016;
  for (int round = 0; round < rounds; ++round, boldness /= 3) {
    Candidate current = best;
    for (std::int64_t left = tries; left > 0 && parts > 1; --left) {
      const int from = below(parts);
      const int distance = below(2) == 0 ? 1 + below(parts - 1) : below(2) == 0 ? 1 : parts - 1;
      Candidate next = with_layer_moved(space, current, from, (from + distance) % parts);
      const double slack =
          boldness * static_cast<double>(left) / static_cast<double>(tries) * below(100) / 100;
      if (next.value > current.value * (1 + slack + planning_tolerance)) continue;
      current = std::move(next);
      if (current.value < best.value * (1 - planning_tolerance)) best = current;
    }
  }
  return best;
}

}  // namespace collectives::detail
