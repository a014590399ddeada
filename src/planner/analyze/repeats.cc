#include "planner/analyze/repeats.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/errors.h"

namespace collectives::detail {
namespace {

using BodyLayers = std::map<std::pair<std::int64_t, std::string>, const MeasuredLayer*>;

BodyLayers body_layers_of(const RankCosts& rank) {
  BodyLayers layers;
  for (const MeasuredLayer& layer : rank.layers) {
    if (layer.kind == pipeline::LayerKind::body) layers[{layer.position, layer.name}] = &layer;
  }
  return layers;
}

/// Empty if they agree.
std::string describe_disagreement(const RankCosts& first, const RankCosts& second) {
  // Between what a busy machine does to a run, and what twice the batch does.
  constexpr double most_ratio = 1.5;
  const BodyLayers ours = body_layers_of(first);
  const BodyLayers theirs = body_layers_of(second);
  double our_time = 0;
  double their_time = 0;
  std::size_t common = 0;
  for (const auto& [key, layer] : ours) {
    const auto other = theirs.find(key);
    if (other == theirs.end()) continue;
    const std::optional<double> bytes = other->second->output_bytes;
    if (layer->output_bytes && bytes && layer->output_bytes != bytes) {
      return fmt::format("a layer puts out {:.0f} bytes in one and {:.0f} in the other", *layer->output_bytes,
                         *bytes);
    }
    our_time += layer->forward;
    their_time += other->second->forward;
    ++common;
  }
  // Our own spans give a layer's index in the model, so runs with different plans can be joined.
  if (!first.stage && common != std::max(ours.size(), theirs.size())) return "they hold different layers";
  if (std::max(our_time, their_time) <= most_ratio * std::min(our_time, their_time)) return "";
  return fmt::format("the same layers take {:.4g} ms in one and {:.4g} ms in the other", our_time,
                     their_time);
}

}  // namespace

void check_repeated_ranks(const std::vector<RankCosts>& ranks, bool has_stages,
                          std::vector<std::string>& notes) {
  std::map<std::int64_t, std::vector<const RankCosts*>> files_of_rank;
  for (const RankCosts& rank : ranks) {
    // PyTorch names the rank whenever there is a process group.
    const bool is_alone = rank.dialect == modules_dialect && rank.counts_from_zero && !has_stages;
    if (rank.has_rank || is_alone) files_of_rank[rank.has_rank ? rank.rank : -1].push_back(&rank);
  }
  bool is_noted = false;
  for (const auto& [number, files] : files_of_rank) {
    const auto is_other_file = [&, &first = *files[0]](const RankCosts* file) {
      return file->path != first.path;
    };
    if (std::ranges::none_of(files, is_other_file)) continue;
    for (const RankCosts* file : files) {
      const std::string difference = is_other_file(file) ? describe_disagreement(*files[0], *file) : "";
      if (difference.empty()) continue;
      throw_invalid(
          "{} and {} {}, but {}; give the files of one run", files[0]->path, file->path,
          number < 0 ? "name no rank and so would be averaged" : fmt::format("are both of rank {}", number),
          difference);
    }
    if (std::exchange(is_noted, true)) continue;
    notes.push_back(
        number < 0
            ? fmt::format("{} traces name no rank. They agree, and are averaged.", files.size())
            : fmt::format("Rank {} is in {} files. They agree, and are averaged.", number, files.size()));
  }
}

}  // namespace collectives::detail
