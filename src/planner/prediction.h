#pragma once

#include "planner/layer_table.h"
#include "planner/simulator.h"

namespace collectives::detail {

/// pipeline::simulate() for a caller that already has the simulator of `request`, which is slow to make.
pipeline::Prediction predict_plan(const pipeline::Plan& plan, const pipeline::PlanRequest& request,
                                  const LayerTable& table, const Simulator& simulator);

}  // namespace collectives::detail
