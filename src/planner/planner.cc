#include <collectives/planner.h>

#include <algorithm>

#include "planner/layer_table.h"
#include "planner/partition.h"
#include "planner/simulator.h"

namespace collectives::pipeline {

PlanChoice choose_plan(const LayerCosts& costs, const PlanRequest& request) {
  return detail::partition(costs, request, {});
}

Prediction simulate(const LayerCosts& costs, const Plan& plan, const std::vector<StageHardware>& stages,
                    Objective objective) {
  const PlanRequest request = detail::request_of(plan, stages, objective);
  const detail::LayerTable table(costs, request);
  const detail::PartLoads loads = table.loads(plan);
  const detail::Simulator simulator(request);

  Prediction prediction{simulator.step_time(loads)};
  for (int index = 0; index < table.stages(); ++index) {
    StagePrediction& stage = prediction.stages.emplace_back();
    for (int part = index; part < table.parts(); part += table.stages()) {
      stage.forward_time += loads[part].forward;
      stage.backward_time += loads[part].backward;
    }
    const double busy = plan.micro_batches * (stage.forward_time + stage.backward_time);
    if (prediction.step_time > 0) stage.bubble = std::max(1 - busy / prediction.step_time, 0.0);
    stage.memory = simulator.peak_memory(index, loads);
    stage.fits = stage.memory <= detail::tolerant_limit(request.stages[index]);
  }
  return prediction;
}

}  // namespace collectives::pipeline
