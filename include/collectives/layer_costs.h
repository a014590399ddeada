// What a model's layers cost, and the files that say so. Link to collectives::pipeline.
//
// Times are in ms and memory in MB, for one layer and one micro-batch. docs/planning.md has the file format.
#pragma once

#include <collectives/layer.h>
#include <collectives/plan.h>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace collectives::pipeline {

struct RecomputeCost {
  /// The whole backward pass, with what it computes again.
  double backward_time = 0;
  double activation_memory = 0;

  friend bool operator==(const RecomputeCost&, const RecomputeCost&) = default;
};

/// A run of `count` layers of one sort.
struct LayerCost {
  std::string name{};
  LayerKind kind = LayerKind::body;
  int count = 1;
  double forward_time = 0;
  /// Without recompute. The default is twice `forward_time`.
  std::optional<double> backward_time{};
  /// Empty, or one for each instance. An instance's other times grow with its forward time.
  std::vector<double> forward_times{};
  std::vector<double> backward_times{};
  /// What it passes to the next layer. The gradients that come back are as large.
  double output_bytes = 0;
  std::optional<double> parameter_memory{};
  /// Without recompute. A body layer that lacks it and has `recompute` modes must use one of those.
  std::optional<double> activation_memory{};
  /// The modes on offer besides Recompute::none. Only body layers use them.
  std::map<Recompute, RecomputeCost> recompute{};
  /// How much of the backward time without recompute is Layer::backward_weights(), from 0 to 1. It is 0 for a
  /// layer that does not split. Only Schedule::zero_bubble uses it.
  double backward_weights_share = 0.5;

  friend bool operator==(const LayerCost&, const LayerCost&) = default;
};

struct LayerCosts {
  /// The model's, for titles. It may be empty.
  std::string name{};
  /// In the model's order: heads, body, tails.
  std::vector<LayerCost> layers{};
  /// Empty, or a StageHardware::speed for each stage that was measured. The times above are for speed 1.
  /// The planner uses only the speeds in its request, so copy these there to plan for the same machines.
  std::vector<double> stage_speeds{};
  /// Empty, or the text of a JSON object that says how the costs were measured.
  std::string analysis{};
  /// What every stage needs beside its layers' memory, such as room for temporary tensors.
  double working_memory = 0;

  friend bool operator==(const LayerCosts&, const LayerCosts&) = default;
};

/// Throws invalid_argument naming the layer, and the field as a file spells it.
void validate(const LayerCosts& costs);

/// The text of a layer-cost file.
std::string to_json(const LayerCosts& costs);
/// A bad file, or one with a misspelt or repeated field, is invalid_argument, naming `source` or `path`, the
/// layer and the field. Other fields are ignored.
LayerCosts parse_layer_costs(std::string_view json, std::string_view source = "text");
LayerCosts load_layer_costs(const std::string& path);

}  // namespace collectives::pipeline
