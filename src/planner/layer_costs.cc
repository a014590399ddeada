#include <collectives/layer_costs.h>

#include "base/errors.h"
#include "base/text.h"
#include "pipeline/counts.h"
#include "planner/cost_fields.h"

namespace collectives::detail {
namespace {

void check_instances(const pipeline::LayerCost& layer, std::string_view field,
                     const std::vector<double>& times) {
  if (!times.empty() && std::ssize(times) != layer.count) {
    throw_invalid("{} has {} times, but nb_layer is {}", field_of_layer(field, layer.name), times.size(),
                  layer.count);
  }
  for (std::size_t index = 0; index < times.size(); ++index) {
    check_cost(field_of_layer(fmt::format("{}[{}]", field, index), layer.name), times[index]);
  }
}

void check_layer_cost(const pipeline::LayerCost& layer) {
  const auto check = [&](std::string_view field, double value) {
    check_cost(field_of_layer(field, layer.name), value);
  };
  if (layer.kind < pipeline::LayerKind::head || layer.kind > pipeline::LayerKind::tail) {
    throw_invalid("{} is {}, which is no LayerKind", field_of_layer("type", layer.name),
                  static_cast<int>(layer.kind));
  }
  check_plan_count(field_of_layer("nb_layer", layer.name), layer.count, 1);
  check("time", layer.forward_time);
  check(mode_fields[0].time, layer.backward_time.value_or(0));
  check_instances(layer, "forward_times", layer.forward_times);
  check_instances(layer, "backward_times", layer.backward_times);
  if (!(layer.backward_weights_share >= 0 && layer.backward_weights_share <= 1)) {
    throw_invalid("{} is {}, but must be {}", field_of_layer(weights_share_field, layer.name),
                  layer.backward_weights_share, allowed_shares);
  }
  check("output_bytes", layer.output_bytes);
  check("memory_parameter", layer.parameter_memory.value_or(0));
  check(mode_fields[0].memory, layer.activation_memory.value_or(0));
  for (const auto& [mode, cost] : layer.recompute) {
    const auto index = static_cast<std::size_t>(mode);
    if (index == 0 || index >= mode_fields.size()) {
      throw_invalid("{} holds the mode {}, but takes only selective, communication, both and full",
                    field_of_layer("recompute", layer.name), to_string(mode));
    }
    check(mode_fields[index].time, cost.backward_time);
    check(mode_fields[index].memory, cost.activation_memory);
  }
}

}  // namespace

void check_cost(std::string_view what, double value) {
  if (!(value >= 0 && value <= largest_cost)) {
    throw_invalid("{} is {}, but must be {}", what, value, allowed_costs);
  }
}

void check_rate(std::string_view what, double value) {
  if (!(value >= 1 / largest_cost && value <= largest_cost)) {
    throw_invalid("{} is {}, but must be a number above 0, from 1e-30 to 1e30", what, value);
  }
}

std::string field_of_layer(std::string_view field, std::string_view name) {
  return fmt::format("{} of layer {}", field, quote(name));
}

}  // namespace collectives::detail

namespace collectives::pipeline {

void validate(const LayerCosts& costs) {
  if (costs.layers.empty()) detail::throw_invalid("layers_description is empty, but must list the layers");
  for (const LayerCost& layer : costs.layers) detail::check_layer_cost(layer);
  detail::check_cost("working_memory", costs.working_memory);
  for (std::size_t stage = 0; stage < costs.stage_speeds.size(); ++stage) {
    detail::check_rate(fmt::format("stage_speeds[{}]", stage), costs.stage_speeds[stage]);
  }
}

}  // namespace collectives::pipeline
