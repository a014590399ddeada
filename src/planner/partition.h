// choose_plan(), with the knobs that users do not need.
#pragma once

#include <collectives/planner.h>

#include <cstdint>

namespace collectives::detail {

/// Work is counted, not timed, so that answers do not depend on the machine.
struct SearchLimits {
  /// For each of a search's phases, in simple operations.
  std::int64_t effort = 100'000'000;
  /// For the frontiers of all runs of layers together.
  std::int64_t frontier_points = 8'000'000;
};

pipeline::PlanChoice partition(const pipeline::LayerCosts& costs, const pipeline::PlanRequest& request,
                               const SearchLimits& limits);

}  // namespace collectives::detail
