#include <collectives/planner.h>

#include <algorithm>

#include "planner/partition.h"
#include "planner/prediction.h"

namespace collectives::detail {

pipeline::Prediction predict_plan(const pipeline::Plan& plan, const pipeline::PlanRequest& request,
                                  const LayerTable& table, const Simulator& simulator) {
  const PartLoads loads = table.loads(plan);
  pipeline::Prediction prediction{simulator.step_time(loads)};
  for (int index = 0; index < table.stages(); ++index) {
    pipeline::StagePrediction& stage = prediction.stages.emplace_back();
    for (int part = index; part < table.parts(); part += table.stages()) {
      stage.forward_time += loads[part].forward;
      stage.backward_time += loads[part].backward + loads[part].backward_weights;
    }
    const double busy = plan.micro_batches * (stage.forward_time + stage.backward_time);
    if (prediction.step_time > 0) stage.bubble = std::max(1 - busy / prediction.step_time, 0.0);
    stage.memory = simulator.peak_memory(index, loads);
    stage.fits = stage.memory <= tolerant_limit(request.stages[index]);
  }
  return prediction;
}

}  // namespace collectives::detail

namespace collectives::pipeline {

PlanChoice choose_plan(const LayerCosts& costs, const PlanRequest& request) {
  return detail::partition(costs, request, {});
}

Prediction simulate(const LayerCosts& costs, const Plan& plan, const std::vector<StageHardware>& stages,
                    Objective objective) {
  const PlanRequest request = detail::request_of(plan, stages, objective);
  const detail::LayerTable table(costs, request);
  return detail::predict_plan(plan, request, table, detail::Simulator(request));
}

}  // namespace collectives::pipeline
