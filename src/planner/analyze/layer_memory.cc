#include "planner/analyze/layer_memory.h"

#include <algorithm>

namespace collectives::detail {

void LayerMemory::add(const LayerMemory& part) {
  weights = weights && part.weights ? std::optional(*weights + *part.weights) : std::nullopt;
  gradients += part.gradients;
  tied += part.tied;
  optimizer_state += part.optimizer_state;
  if (part.activations) activations = activations.value_or(0) + *part.activations;
  output = std::max(output, part.output);
}

void widen(std::optional<LayerMemory>& memory, const LayerMemory& other) {
  LayerMemory& most = memory ? *memory : memory.emplace(other);
  // The measurement with more gradients has seen more of the layer, so it says whether the weights are known.
  if (most.gradients == other.gradients || (most.weights && other.weights)) {
    most.weights = std::max(most.weights, other.weights);
  } else if (other.gradients > most.gradients) {
    most.weights = other.weights;
  }
  most.gradients = std::max(most.gradients, other.gradients);
  most.tied = std::max(most.tied, other.tied);
  most.optimizer_state = std::max(most.optimizer_state, other.optimizer_state);
  most.activations = std::max(most.activations, other.activations);
  most.output = std::max(most.output, other.output);
}

std::optional<double> LayerMemory::parameters() const {
  return weights ? std::optional(*weights + gradients + optimizer_state) : std::nullopt;
}

bool LayerMemory::resembles(const LayerMemory& other) const {
  // Equal layers differ by a GPU allocator's rounding, and a frozen one from the others by 2 times or more.
  constexpr double most_ratio = 1.25;
  const auto are_close = [](std::optional<double> a, std::optional<double> b) {
    return a && b ? std::max(*a, *b) <= most_ratio * std::min(*a, *b) : a == b;
  };
  return are_close(parameters(), other.parameters()) && are_close(activations, other.activations);
}

void LayerMemory::write_to(pipeline::LayerCost& cost, double input) const {
  if (const auto bytes = parameters()) cost.parameter_memory = *bytes / bytes_per_mb;
  if (activations) cost.activation_memory = *activations / bytes_per_mb;
  if (cost.kind == pipeline::LayerKind::tail) return;
  // The planner takes the last head's output for that of all.
  const double boundary = std::max(input, output);
  cost.output_bytes = cost.kind == pipeline::LayerKind::head ? boundary : output;
  // A recomputed layer keeps its input. An output that the next layer keeps counts in this one.
  if (cost.kind != pipeline::LayerKind::body || output == 0 || boundary >= activations.value_or(0)) return;
  cost.recompute[pipeline::Recompute::full] = {
      cost.backward_time.value_or(2 * cost.forward_time) + cost.forward_time, boundary / bytes_per_mb};
}

}  // namespace collectives::detail
