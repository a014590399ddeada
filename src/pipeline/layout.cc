#include "pipeline/layout.h"

#include <collectives/pipeline.h>
#include <fmt/format.h>

#include <numeric>

#include "base/errors.h"
#include "base/names.h"
#include "base/text.h"
#include "base/wire.h"

namespace collectives::detail {
namespace {

using pipeline::LayerKind;
using pipeline::LayerSpec;
using pipeline::Plan;

/// A line for each thing that the ranks must agree on. Counts come before their lists, so the first line that
/// differs exists on every rank.
std::vector<std::string> describe_model(const std::vector<LayerSpec>& layers, const Plan& plan) {
  std::vector<std::string> lines = {fmt::format("the schedule is {}", to_string(plan.schedule)),
                                    fmt::format("micro_batches is {}", plan.micro_batches),
                                    fmt::format("the plan has {} stages", plan.layers.size()),
                                    fmt::format("the plan has {} recompute modes", plan.recompute.size()),
                                    fmt::format("there are {} layers", layers.size())};
  for (std::size_t stage = 0; stage < plan.layers.size(); ++stage) {
    lines.push_back(fmt::format("stage {} has [{}] layers", stage, fmt::join(plan.layers[stage], ", ")));
  }
  for (std::size_t index = 0; index < plan.recompute.size(); ++index) {
    lines.push_back(fmt::format("recompute[{}] is {}", index, to_string(plan.recompute[index])));
  }
  for (std::size_t index = 0; index < layers.size(); ++index) {
    lines.push_back(fmt::format("layer {} is the {} layer {}", index,
                                name_in(layer_kind_names, layers[index].kind), quote(layers[index].name)));
  }
  return lines;
}

}  // namespace

std::vector<std::vector<PlacedLayer>> place_layers(const std::vector<LayerSpec>& layers, const Plan& plan,
                                                   int stages) {
  pipeline::validate(plan);
  if (std::ssize(plan.layers) != stages) {
    throw_invalid("the plan has {} stages, but the group has {} ranks", plan.layers.size(), stages);
  }
  if (const auto stray = std::ranges::is_sorted_until(layers, {}, &LayerSpec::kind); stray != layers.end()) {
    throw_invalid("layer {} ({}) is a {} layer after a {} layer, but the order must be head, body, tail",
                  stray - layers.begin(), quote(stray->name), name_in(layer_kind_names, stray->kind),
                  name_in(layer_kind_names, std::prev(stray)->kind));
  }
  std::vector<std::vector<PlacedLayer>> parts(stages * plan.layers[0].size());
  if (parts.size() > layers.size()) {
    throw_invalid("there are only {} layers for {} stages of {} chunks each; use fewer", layers.size(),
                  stages, plan.layers[0].size());
  }
  int planned = 0;
  for (const auto& chunks : plan.layers) planned = std::accumulate(chunks.begin(), chunks.end(), planned);
  if (const auto body = std::ranges::count(layers, LayerKind::body, &LayerSpec::kind); body != planned) {
    throw_invalid("the plan's stages have {} body layers in all, but the model has {}", planned, body);
  }

  int index = 0;
  for (; index < std::ssize(layers) && layers[index].kind == LayerKind::head; ++index) {
    parts.front().push_back({index});
  }
  const int heads = index;
  for (std::size_t part = 0; part < parts.size(); ++part) {
    for (int left = plan.layers[part % stages][part / stages]; left > 0; --left, ++index) {
      parts[part].push_back(
          {index, plan.recompute.empty() ? pipeline::Recompute::none : plan.recompute[index - heads]});
    }
  }
  for (; index < std::ssize(layers); ++index) parts.back().push_back({index});
  for (std::size_t part = 0; part < parts.size(); ++part) {
    if (parts[part].empty()) {
      throw_invalid("the plan gives chunk {} of stage {} no layer, but each needs one", part / stages,
                    part % stages);
    }
  }
  return parts;
}

void check_same_model(GroupCoordinator& group, const std::vector<LayerSpec>& layers, const Plan& plan) {
  std::vector<std::vector<std::string>> models;
  for (const std::string& bytes : group.all_gather_bytes(encode(describe_model(layers, plan)))) {
    models.push_back(WireReader(bytes).get<std::vector<std::string>>());
  }
  const std::string headline =
      fmt::format("the ranks of group {} disagree on the pipeline", quote(group.name()));
  std::vector<std::string> lines(models.size());
  for (std::size_t line = 0; line < models[0].size(); ++line) {
    for (std::size_t rank = 0; rank < models.size(); ++rank) lines[rank] = models[rank].at(line);
    if (const auto violation = group.find_disagreement(
            lines, headline, "Every rank must pass the same layers and the same plan.")) {
      throw Error(*violation);
    }
  }
}

}  // namespace collectives::detail

namespace collectives::pipeline {

std::vector<int> layers_of_stage(const std::vector<LayerSpec>& layers, const Plan& plan, int stage) {
  const auto stages = static_cast<int>(plan.layers.size());
  const auto parts = detail::place_layers(layers, plan, stages);
  if (stage < 0 || stage >= stages) {
    detail::throw_invalid("the stage is {}, but the plan has stages 0 to {}", stage, stages - 1);
  }
  std::vector<int> indices;
  for (int part = stage; part < std::ssize(parts); part += stages) {
    for (const detail::PlacedLayer& place : parts[part]) indices.push_back(place.index);
  }
  return indices;
}

}  // namespace collectives::pipeline
