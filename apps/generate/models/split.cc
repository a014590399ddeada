#include "models/split.h"

#include <algorithm>

#include "base/errors.h"

namespace collectives::detail {

pipeline::Plan plan_even_layers(const LlamaFiles& model, int stages) {
  const auto layers = static_cast<int>(model.config.layers);
  if (stages > layers) {
    throw_invalid("{}: num_hidden_layers is {}, which is too few for {} stages", model.config.path, layers,
                  stages);
  }
  return {.layers = pipeline::split_evenly(layers, stages), .micro_batches = stages};
}

pipeline::Plan plan_even_bytes(const LlamaFiles& model, int stages) {
  pipeline::Plan plan = plan_even_layers(model, stages);
  std::ranges::fill(plan.layers, std::vector{1});
  const std::size_t layer_bytes = model.decoders.front().matrix_bytes();
  std::vector<std::size_t> bytes(plan.layers.size(), layer_bytes);
  bytes.back() += model.output_head.weights.front().size_bytes();
  for (std::size_t placed = bytes.size(); placed < model.config.layers; ++placed) {
    const auto lightest = std::ranges::min_element(bytes);
    *lightest += layer_bytes;
    ++plan.layers[lightest - bytes.begin()].front();
  }
  return plan;
}

pipeline::Plan plan_from_file(const LlamaFiles& model, const std::string& path,
                              std::vector<std::string>& notes) {
  const pipeline::Plan plan = pipeline::load_plan(path);
  std::size_t layers = 0;
  for (const std::vector<int>& chunks : plan.layers) {
    if (chunks.size() != 1) {
      throw_invalid("{}: \"layers\" gives a stage {} chunks, but generation runs one on each", path,
                    chunks.size());
    }
    layers += chunks.front();
  }
  if (layers != model.config.layers) {
    throw_invalid("{}: the stages' \"layers\" add up to {}, but num_hidden_layers is {} in {}", path, layers,
                  model.config.layers, model.config.path);
  }
  if (plan.schedule != pipeline::Schedule::forward_only) {
    notes.push_back(
        fmt::format("{} has the training schedule {}, which is not applied; its split may suit "
                    "generation less than one planned with --schedule forward-only",
                    path, to_string(plan.schedule)));
  }
  const auto stages = static_cast<int>(plan.layers.size());
  return {.layers = plan.layers, .micro_batches = plan.micro_batches > 1 ? plan.micro_batches : stages};
}

}  // namespace collectives::detail
