// The forms in which `collectives plan` prints a plan.
#pragma once

#include <collectives/planner.h>

#include <string>
#include <vector>

namespace collectives::tools {

struct PlanReport {
  pipeline::LayerCosts costs;
  pipeline::PlanRequest request;
  pipeline::PlanChoice choice;
  /// False for a split that the user gave, of which no bound is known.
  bool was_searched = true;
};

std::string plan_as_table(const PlanReport& report);
/// A plan file, with the figures added.
std::string plan_as_json(const PlanReport& report);

}  // namespace collectives::tools
