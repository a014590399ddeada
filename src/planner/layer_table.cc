#include "planner/layer_table.h"

#include <collectives/communicator.h>

#include <algorithm>

#include "base/errors.h"
#include "base/sizes.h"
#include "pipeline/counts.h"
#include "planner/cost_fields.h"

namespace collectives::detail {
namespace {

constexpr double bytes_per_ms_at_1_gb_per_s = 1e6;

void check_request(const pipeline::PlanRequest& request) {
  check_plan_count("the number of stages", std::ssize(request.stages), 1);
  check_schedule(request.schedule, static_cast<int>(request.stages.size()), request.micro_batches,
                 request.chunks);
  for (std::size_t index = 0; index < request.stages.size(); ++index) {
    const pipeline::StageHardware& stage = request.stages[index];
    const auto name = [&](std::string_view what) { return fmt::format("the {} of stage {}", what, index); };
    check_rate(name("speed"), stage.speed);
    check_cost(name("memory limit"), stage.memory_limit.value_or(0));
    check_cost(name("link latency"), stage.link_latency);
    check_rate(name("link bandwidth"), stage.link_bandwidth.value_or(1));
  }
}

/// Of an instance that takes `forward`.
std::vector<ModeCost> training_modes(const pipeline::LayerCost& layer, int instance, double forward,
                                     pipeline::Schedule schedule) {
  const double scale = layer.forward_time > 0 ? std::min(forward / layer.forward_time, largest_cost) : 1;
  const double usual = layer.backward_time.value_or(2 * layer.forward_time);
  const double backward = !layer.backward_times.empty() ? layer.backward_times[instance]
                          : layer.backward_time         ? usual * scale
                                                        : 2 * forward;
  const bool is_body = layer.kind == pipeline::LayerKind::body;
  std::vector<ModeCost> modes;
  const auto offer = [&](pipeline::Recompute mode, double time, double activations) {
    // The runner cannot put off any work of a layer that it recomputes fully.
    const bool defers = schedule == pipeline::Schedule::zero_bubble && mode != pipeline::Recompute::full;
    const double deferred = defers ? std::min(layer.backward_weights_share * backward, time) : 0;
    modes.push_back({mode, {time - deferred, deferred, activations}});
  };
  if (layer.activation_memory || layer.recompute.empty() || !is_body) {
    offer(pipeline::Recompute::none, backward, layer.activation_memory.value_or(0));
  }
  for (const auto& [mode, cost] : layer.recompute) {
    offer(mode, std::max(backward + (cost.backward_time - usual) * scale, 0.0), cost.activation_memory);
  }
  return modes;
}

}  // namespace

LayerTable::LayerTable(const pipeline::LayerCosts& costs, const pipeline::PlanRequest& request)
    : costs_(costs), request_(request) {
  validate(costs);
  check_request(request);
  long long instances = 0;
  for (const pipeline::LayerCost& layer : costs.layers) instances += layer.count;
  check_plan_count("the number of layers", instances, 1);
  for (std::size_t sort = 0; sort < costs.layers.size(); ++sort) add(sort);
}

void LayerTable::add(std::size_t sort) {
  const pipeline::LayerCost& layer = costs_.layers[sort];
  const double parameters = layer.parameter_memory.value_or(0);
  for (int instance = 0; instance < layer.count; ++instance) {
    const double forward = layer.forward_times.empty() ? layer.forward_time : layer.forward_times[instance];
    std::vector<ModeCost> modes = request_.schedule == pipeline::Schedule::forward_only
                                      ? std::vector<ModeCost>(1)
                                      : training_modes(layer, instance, forward, request_.schedule);
    if (layer.kind == pipeline::LayerKind::body) {
      body_.push_back({sort, layer.output_bytes, std::move(modes)});
      forward_before_.push_back(forward_before_.back() + forward);
      parameters_before_.push_back(parameters_before_.back() + parameters);
      continue;
    }
    End& end = layer.kind == pipeline::LayerKind::head ? head_ : tail_;
    end.exists = true;
    end.forward += forward;
    end.parameters += parameters;
    end.total = end.total + modes[0].total;
    end.output_bytes = layer.output_bytes;
  }
}

int LayerTable::fewest_layers(int part) const {
  return (part == 0 && head_.exists) || (part == parts() - 1 && tail_.exists) ? 0 : 1;
}

PartLoad LayerTable::load(int part, int begin, int end, RecomputeTotal total) const {
  PartLoad sum{.forward = forward_before_[end] - forward_before_[begin],
               .parameters = parameters_before_[end] - parameters_before_[begin]};
  const auto include = [&](const End& layers) {
    sum.forward += layers.forward;
    sum.parameters += layers.parameters;
    total = total + layers.total;
  };
  const bool is_last = part == parts() - 1;
  if (part < stages()) sum.parameters += costs_.working_memory;
  if (part == 0) include(head_);
  if (is_last) include(tail_);

  const pipeline::StageHardware& stage = request_.stages[part % stages()];
  sum.forward /= stage.speed;
  sum.backward = total.backward / stage.speed;
  sum.backward_weights = total.backward_weights / stage.speed;
  sum.activations = total.activations;
  if (stages() == 1) return sum;
  const double bytes = is_last && tail_.exists ? tail_.output_bytes
                       : end > 0               ? body_[end - 1].output_bytes
                                               : head_.output_bytes;
  if (stage.link_bandwidth) sum.transfer = bytes / (*stage.link_bandwidth * bytes_per_ms_at_1_gb_per_s);
  sum.blocks = bytes > static_cast<double>(Communicator::max_eager_bytes);
  return sum;
}

PartLoads LayerTable::loads(const pipeline::Plan& plan) const {
  const std::vector<int> ends = part_ends(plan.layers);
  if (ends.back() != layers()) {
    throw_invalid("the plan's stages have {} body layers in all, but the model has {}", ends.back(),
                  layers());
  }
  const bool has_modes = !plan.recompute.empty() && plan.schedule != pipeline::Schedule::forward_only;
  PartLoads list;
  for (int part = 0, begin = 0; part < parts(); begin = ends[part++]) {
    if (ends[part] - begin < fewest_layers(part)) {
      throw_invalid("the plan gives chunk {} of stage {} no layer, but each needs one", part / stages(),
                    part % stages());
    }
    RecomputeTotal total;
    for (int index = begin; index < ends[part]; ++index) {
      const BodyLayer& layer = body_[index];
      const auto mode = has_modes ? plan.recompute[index] : pipeline::Recompute::none;
      const auto cost = std::ranges::find(layer.modes, mode, &ModeCost::mode);
      if (cost == layer.modes.end()) {
        throw_invalid("the plan gives body layer {} the recompute mode {}, but {} is missing", index,
                      to_string(mode),
                      field_of_layer(mode_fields[static_cast<std::size_t>(mode)].memory,
                                     costs_.layers[layer.sort].name));
      }
      total = total + cost->total;
    }
    list.push_back(load(part, begin, ends[part], total));
  }
  return list;
}

long long count_body_layers(const pipeline::LayerCosts& costs) {
  long long count = 0;
  for (const pipeline::LayerCost& layer : costs.layers) {
    if (layer.kind == pipeline::LayerKind::body) count += layer.count;
  }
  return count;
}

std::vector<int> part_ends(const std::vector<std::vector<int>>& layers) {
  std::vector<int> ends;
  int end = 0;
  for (std::size_t chunk = 0; chunk < layers[0].size(); ++chunk) {
    for (const std::vector<int>& stage : layers) ends.push_back(end += stage[chunk]);
  }
  return ends;
}

pipeline::PlanRequest request_of(const pipeline::Plan& plan,
                                 const std::vector<pipeline::StageHardware>& stages,
                                 pipeline::Objective objective) {
  validate(plan);
  if (!stages.empty() && stages.size() != plan.layers.size()) {
    throw_invalid("the plan has {} stages, but the hardware of {} is given", plan.layers.size(),
                  stages.size());
  }
  return {stages.empty() ? std::vector<pipeline::StageHardware>(plan.layers.size()) : stages, plan.schedule,
          plan.micro_batches, static_cast<int>(plan.layers[0].size()), objective};
}

}  // namespace collectives::detail
