// What a layer holds, and how a layer-cost file says it.
#pragma once

#include <collectives/layer_costs.h>

#include <optional>

namespace collectives::detail {

inline constexpr double bytes_per_mb = 1e6;

/// In bytes, for one micro-batch. A figure that the trace cannot tell is empty.
struct LayerMemory {
  /// Takes in a part that runs beside this one.
  void add(const LayerMemory& part);
  /// Weights, gradients and optimizer state.
  std::optional<double> parameters() const;
  /// Whether one entry of a layer-cost file can stand for both without much waste.
  bool resembles(const LayerMemory& other) const;
  /// Sets the memory fields of `cost`, whose times are known. `input` is what the layer before passes on.
  void write_to(pipeline::LayerCost& cost, double input) const;

  std::optional<double> weights = 0;
  double gradients = 0;
  /// The part of `gradients` that is of weights which the other end of the model has too.
  double tied = 0;
  double optimizer_state = 0;
  /// What the forward pass allocates and keeps for the backward pass, without recompute.
  std::optional<double> activations{};
  double output = 0;
};

/// Takes in another measurement of the same layer, and keeps the larger figures.
void widen(std::optional<LayerMemory>& memory, const LayerMemory& other);

}  // namespace collectives::detail
