#include "models/split.h"

#include <algorithm>

#include "base/errors.h"

namespace collectives::detail {
namespace {

/// Passes one layer on to a neighbouring stage, if that makes the larger of the two smaller.
bool pass_layer(const MemoryUse& use, pipeline::Plan& plan, std::size_t from, std::size_t to) {
  if (plan.layers[from].front() == 1) return false;
  pipeline::Plan moved = plan;
  --moved.layers[from].front();
  ++moved.layers[to].front();
  if (use.of_stage(moved, to) >= use.of_stage(plan, from)) return false;
  plan = std::move(moved);
  return true;
}

}  // namespace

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
  std::size_t all_bytes = 0;
  for (const StoredDecoder& decoder : model.decoders) all_bytes += decoder.matrix_bytes();
  const std::size_t layer_bytes = all_bytes / model.decoders.size();
  std::vector<std::size_t> bytes(plan.layers.size(), layer_bytes);
  bytes.back() += matrix_bytes(model.output_head);
  for (std::size_t placed = bytes.size(); placed < model.config.layers; ++placed) {
    const auto lightest = std::ranges::min_element(bytes);
    *lightest += layer_bytes;
    ++plan.layers[lightest - bytes.begin()].front();
  }
  // That took each layer for a mean one, but the layers of a quantised model differ.
  const MemoryUse use{model, {model.config, 0, 1}};
  for (std::size_t stage = 1; stage < bytes.size();) {
    const bool has_moved = pass_layer(use, plan, stage - 1, stage) || pass_layer(use, plan, stage, stage - 1);
    stage = has_moved ? 1 : stage + 1;
  }
  return plan;
}

pipeline::Plan fit_plan(const LlamaFiles& model, pipeline::Plan plan, std::span<const RankRoom> rooms,
                        const BatchLimits& limits) {
  const std::size_t stages = plan.layers.size();
  const std::size_t each = rooms.size() / stages;
  const auto need_of = [&](std::size_t rank) {
    const TensorShare share(model.config, static_cast<int>(rank % each), static_cast<int>(each));
    return MemoryUse{model, share, rooms[rank].reserves_cache ? limits : BatchLimits()}.of_stage(plan,
                                                                                                 rank / each);
  };
  const auto fits = [&](std::size_t stage) {
    for (std::size_t rank = stage * each; rank < (stage + 1) * each; ++rank) {
      if (need_of(rank) > rooms[rank].bytes) return false;
    }
    return true;
  };
  const auto shed = [&](std::size_t from, std::size_t to) {
    for (int& layers = plan.layers[from].front(); layers > 1 && !fits(from); --layers)
      ++plan.layers[to].front();
  };
  for (std::size_t stage = 0; stage + 1 < stages; ++stage) shed(stage, stage + 1);
  for (std::size_t stage = stages - 1; stage > 0; --stage) shed(stage, stage - 1);

  std::size_t needed = 0;
  std::size_t room = 0;
  bool all_fit = true;
  for (std::size_t rank = 0; rank < rooms.size(); ++rank) {
    needed += need_of(rank);
    room += rooms[rank].bytes;
    all_fit = all_fit && need_of(rank) <= rooms[rank].bytes;
  }
  if (all_fit) return plan;
  throw_error(ErrorCode::unavailable,
              "the model no longer fits: it takes {:.1f} MB in whole layers, and the ranks that are left "
              "have {:.1f} MB",
              static_cast<double>(needed) / 1e6, static_cast<double>(room) / 1e6);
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
