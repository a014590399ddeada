#include "planner/analyze/join.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <ranges>
#include <set>
#include <tuple>

#include "base/errors.h"
#include "base/text.h"
#include "planner/analyze/repeats.h"

namespace collectives::detail {
namespace {

using pipeline::LayerKind;

bool is_body_layer(const MeasuredLayer& layer) { return layer.kind == LayerKind::body; }

/// To the picosecond, which keeps the last bits of a sum out of the file.
double mean_of(const std::vector<double>& values) {
  return std::round(std::accumulate(values.begin(), values.end(), 0.0) / values.size() * 1e9) / 1e9;
}

/// PyTorch numbers each process's modules from 0, so the numbers do not tell stages from replicas. The ends
/// do: only the first stage has the whole head, and only the last has the tail. Returns each rank's stage.
std::vector<std::size_t> infer_stages(const std::vector<RankCosts>& ranks, std::vector<std::string>& notes) {
  std::vector<std::size_t> stages(ranks.size());
  // A rank that is in several files has one entry.
  std::vector<std::set<std::pair<LayerKind, std::string>>> ends;
  std::vector<std::size_t> entry_of;
  for (const RankCosts* last = nullptr; const RankCosts& rank : ranks) {
    if (rank.stage || (!rank.counts_from_zero && std::ranges::any_of(rank.layers, is_body_layer)))
      return stages;
    if (last == nullptr || !last->has_rank || !rank.has_rank || last->rank != rank.rank) ends.emplace_back();
    last = &rank;
    entry_of.push_back(ends.size() - 1);
    for (const MeasuredLayer& layer : rank.layers) {
      if (!is_body_layer(layer) && !layer.is_remainder) ends.back().emplace(layer.kind, layer.name);
    }
  }
  // A replica may run more than the others, as when rank 0 computes a metric.
  const bool all_share_a_tail = std::ranges::any_of(ends[0], [&](const auto& end) {
    return end.first == LayerKind::tail &&
           std::ranges::all_of(ends, [&](const auto& other) { return other.contains(end); });
  });
  if (all_share_a_tail) return stages;
  const auto second_stage = std::ranges::find_if(ends, [&](const auto& other) { return other != ends[0]; });
  if (second_stage == ends.end()) return stages;
  const std::size_t width = second_stage - ends.begin();
  const std::size_t period = std::find(second_stage, ends.end(), ends[0]) - ends.begin();
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) stages[rank] = entry_of[rank] % period / width;
  // The last stage's ranks are those with the tail, and the counting must have put just those together.
  const auto has_tail = [&](std::size_t entry) {
    return !ends[entry].empty() && ends[entry].rbegin()->first == LayerKind::tail;
  };
  for (std::size_t entry = 1; entry < period; ++entry) {
    const bool is_wrong = entry % width != 0 ? has_tail(entry) != has_tail(entry - 1)
                                             : has_tail(entry) && ends[entry] == ends[entry - 1] &&
                                                   ends[entry] == ends[period - 1];
    if (!is_wrong) continue;
    throw_invalid(
        "the traces are of pipeline stages, with {} rank(s) of the first and another number of a later one, "
        "so "
        "it is not clear which are replicas; give the same number of ranks for every stage",
        width);
  }
  notes.push_back(
      fmt::format("Each rank numbers its layers from 0 and their heads and tails differ, so they are taken "
                  "as {} pipeline stages in the order of their ranks.",
                  std::ranges::max(stages) + 1));
  return stages;
}

/// Our body layers of one name do the same work, so if each stage agrees with itself and not with the others,
/// it is the machines that differ. Returns their speeds, the fastest being 1, or nothing.
std::vector<double> infer_speeds(const std::vector<RankCosts>& ranks) {
  // Well above the few percent by which equal cores differ from run to run.
  constexpr double distinct = 1.25;
  std::map<std::int64_t, std::vector<double>> stages;
  std::set<std::string> names;
  for (const RankCosts& rank : ranks) {
    if (!rank.stage) return {};
    std::vector<double>& times = stages[*rank.stage];
    for (const MeasuredLayer& layer : rank.layers) {
      if (!is_body_layer(layer)) continue;
      names.insert(layer.name);
      times.push_back(layer.forward);
    }
  }
  if (names.size() != 1 || stages.begin()->first != 0 || stages.rbegin()->first != std::ssize(stages) - 1)
    return {};
  std::vector<double> speeds;
  double spread = 1;
  for (auto& [stage, times] : stages) {
    if (times.size() < 2) return {};
    // A busy machine disturbs some layers, and a stage's first starts with a cold cache.
    std::ranges::sort(times);
    const std::size_t odd_ones = times.size() / 4;
    if (times[odd_ones] <= 0) return {};
    spread = std::max(spread, times[times.size() - 1 - odd_ones] / times[odd_ones]);
    speeds.push_back(1 / median_of(times));
  }
  const auto [slowest, fastest] = std::ranges::minmax(speeds);
  // Caches have made a stage's later layers 1.3 times as quick as its first, which must not hide a wide gap.
  if (fastest < distinct * slowest || spread >= std::max(distinct, std::sqrt(fastest / slowest))) return {};
  for (double& speed : speeds) speed /= fastest;
  return speeds;
}

/// Only the model's first and last stage have a head and a tail. What another stage computes before or after
/// its layers lies between two of the model's, and counts in the nearest.
void fold_inner_remainders(std::vector<RankCosts>& ranks, const std::vector<std::size_t>& stages) {
  std::set<std::pair<std::size_t, std::int64_t>> places;
  for (std::size_t index = 0; index < ranks.size(); ++index) {
    for (const MeasuredLayer& layer : ranks[index].layers) {
      if (is_body_layer(layer)) places.emplace(stages[index], layer.position);
    }
  }
  for (std::size_t index = 0; index < ranks.size(); ++index) {
    std::vector<MeasuredLayer>& layers = ranks[index].layers;
    for (const LayerKind kind : {LayerKind::head, LayerKind::tail}) {
      const auto rest = std::ranges::find_if(
          layers, [&](const MeasuredLayer& layer) { return layer.is_remainder && layer.kind == kind; });
      if (rest == layers.end()) continue;
      auto body = layers | std::views::filter(is_body_layer);
      const auto [first, last] = std::ranges::minmax_element(body, {}, &MeasuredLayer::position);
      MeasuredLayer& nearest = kind == LayerKind::head ? *first : *last;
      if (std::pair(stages[index], nearest.position) ==
          (kind == LayerKind::head ? *places.begin() : *places.rbegin()))
        continue;
      nearest.forward += rest->forward;
      if (nearest.backward) *nearest.backward += rest->backward.value_or(0);
      if (rest->memory) nearest.memory->add(*rest->memory);
      layers.erase(rest);
    }
  }
}

/// What the ranks that hold one layer say about it.
struct JoinedLayer {
  std::string name;
  std::int64_t position = 0;
  std::vector<double> forward{};
  std::vector<double> backward{};
  std::vector<double> backward_weights{};
  std::vector<double> bytes{};
  std::optional<LayerMemory> memory{};
};

/// The kind, the stage, the position, and a name where that is what tells layers apart.
using JoinKey = std::tuple<LayerKind, std::size_t, std::int64_t, std::string>;

std::map<JoinKey, JoinedLayer> gather_layers(const std::vector<RankCosts>& ranks,
                                             const std::vector<std::size_t>& stages,
                                             const std::vector<double>& speeds) {
  // In our own traces, a position is an index among the layers of all kinds.
  std::map<std::int64_t, const MeasuredLayer*> by_index;
  std::map<JoinKey, JoinedLayer> layers;
  for (std::size_t index = 0; const RankCosts& rank : ranks) {
    const std::size_t stage = stages[index++];
    const double speed = speeds.empty() ? 1 : speeds[*rank.stage];
    for (const MeasuredLayer& layer : rank.layers) {
      const JoinKey key = rank.stage || is_body_layer(layer) ? JoinKey{layer.kind, stage, layer.position, ""}
                                                             : JoinKey{layer.kind, 0, 0, layer.name};
      JoinedLayer& joined = layers.try_emplace(key, JoinedLayer{layer.name, layer.position}).first->second;
      const std::string& known =
          rank.stage ? by_index.try_emplace(layer.position, &layer).first->second->name : joined.name;
      if (known != layer.name) {
        throw_invalid(
            "layer {} is {} on one rank and {} on another; analyze one model at a time, or give --layers",
            layer.position, quote(known), quote(layer.name));
      }
      joined.forward.push_back(layer.forward * speed);
      if (layer.backward) joined.backward.push_back(*layer.backward * speed);
      if (layer.backward) joined.backward_weights.push_back(layer.backward_weights * speed);
      if (layer.output_bytes) joined.bytes.push_back(*layer.output_bytes);
      if (layer.memory) widen(joined.memory, *layer.memory);
    }
  }
  return layers;
}

void note_gaps(const std::map<JoinKey, JoinedLayer>& layers, bool are_ours, std::vector<std::string>& notes) {
  std::set<std::int64_t> positions;
  for (const auto& [key, layer] : layers) {
    if (are_ours || std::get<0>(key) == LayerKind::body) positions.insert(layer.position);
  }
  if (positions.empty()) return;
  // Other people's layers may count from 1.
  const std::int64_t first = !are_ours && *positions.begin() == 1 ? 1 : 0;
  if (const std::int64_t missing = *positions.rbegin() - first + 1 - std::ssize(positions); missing > 0) {
    notes.push_back(
        fmt::format("The layers are numbered up to {}, but {} of them are in no trace. Is a rank missing?",
                    *positions.rbegin(), missing));
  }
}

/// Joins neighbours that have one name into a run. A run has one figure for each kind of memory, the largest,
/// so a layer that needs much more or less starts another.
std::vector<pipeline::LayerCost> list_costs(const std::map<JoinKey, JoinedLayer>& layers) {
  std::multimap<JoinKey, const JoinedLayer*> order;
  for (const auto& [key, layer] : layers) {
    order.emplace(JoinKey{std::get<0>(key), std::get<1>(key), layer.position, ""}, &layer);
  }
  // By run: the sums of the weights' parts and of the whole backward passes.
  std::map<std::size_t, std::pair<double, double>> backward_sums;
  std::vector<pipeline::LayerCost> costs;
  std::vector<std::optional<LayerMemory>> memories;
  const auto resembles_run = [&](const std::optional<LayerMemory>& memory) {
    return memory && memories.back() ? memory->resembles(*memories.back()) : !memory && !memories.back();
  };
  for (const auto& [key, entry] : order) {
    const JoinedLayer& layer = *entry;
    if (costs.empty() || costs.back().name != layer.name || costs.back().kind != std::get<0>(key) ||
        !resembles_run(layer.memory)) {
      costs.push_back({.name = layer.name, .kind = std::get<0>(key)});
      memories.emplace_back();
    }
    if (layer.memory) widen(memories.back(), *layer.memory);
    pipeline::LayerCost& cost = costs.back();
    cost.forward_times.push_back(mean_of(layer.forward));
    if (!layer.backward.empty()) cost.backward_times.push_back(mean_of(layer.backward));
    if (!layer.bytes.empty()) cost.output_bytes = std::max(cost.output_bytes, mean_of(layer.bytes));
    if (layer.backward.empty()) continue;
    backward_sums[costs.size() - 1].first += mean_of(layer.backward_weights);
    backward_sums[costs.size() - 1].second += mean_of(layer.backward);
  }
  // A trace in which no layer splits says nothing of how they would, so they keep the default.
  if (std::ranges::any_of(backward_sums, [](const auto& run) { return run.second.first > 0; })) {
    for (const auto& [run, sums] : backward_sums) {
      costs[run].backward_weights_share = sums.second > 0 ? sums.first / sums.second : 0;
    }
  }
  for (pipeline::LayerCost& cost : costs) {
    cost.count = static_cast<int>(cost.forward_times.size());
    cost.forward_time = mean_of(cost.forward_times);
    if (!cost.backward_times.empty()) cost.backward_time = mean_of(cost.backward_times);
    if (cost.backward_times.size() != cost.forward_times.size()) cost.backward_times.clear();
    if (cost.kind != LayerKind::body && cost.count == 1) cost.forward_times = cost.backward_times = {};
  }
  for (std::size_t run = 0; run < costs.size(); ++run) {
    if (memories[run]) memories[run]->write_to(costs[run], run > 0 ? costs[run - 1].output_bytes : 0);
  }
  return costs;
}

/// People profile a few layers of a model that they cannot yet run whole.
void extend_body(std::vector<pipeline::LayerCost>& costs, const WantedName& wanted,
                 std::vector<std::string>& notes) {
  pipeline::LayerCost* last = nullptr;
  int seen = 0;
  for (pipeline::LayerCost& cost : costs) {
    if (cost.kind != LayerKind::body || cost.name != wanted.name) continue;
    seen += cost.count;
    last = &cost;
  }
  if (last == nullptr || wanted.count == 0 || wanted.count == seen) return;
  notes.push_back(fmt::format("{} gives {} layers of {}, and the traces show {}. {}", wanted.source,
                              wanted.count, quote(wanted.name), seen,
                              wanted.count > seen ? "The others get the mean." : "All of those are kept."));
  if (wanted.count < seen) return;
  for (const pipeline::LayerCost& cost : costs) {
    if (cost.kind != LayerKind::body || cost.name != wanted.name || !last->parameter_memory) continue;
    last->parameter_memory = std::max(last->parameter_memory, cost.parameter_memory);
    last->activation_memory = std::max(last->activation_memory, cost.activation_memory);
  }
  last->count += wanted.count - seen;
  last->forward_times.resize(last->count, last->forward_time);
  if (!last->backward_times.empty()) last->backward_times.resize(last->count, *last->backward_time);
}

}  // namespace

pipeline::LayerCosts join_ranks(std::vector<RankCosts> ranks, std::span<const WantedName> wanted,
                                std::vector<std::string>& notes) {
  // Ranks without a number stay in the order of their files.
  std::multimap<std::int64_t, RankCosts> by_number;
  for (const RankCosts& rank : ranks) by_number.emplace(rank.rank, rank);
  ranks.clear();
  for (auto& [number, rank] : by_number) ranks.push_back(std::move(rank));
  pipeline::LayerCosts costs;
  costs.stage_speeds = infer_speeds(ranks);
  if (!costs.stage_speeds.empty()) {
    notes.push_back(
        fmt::format("The stages run the same layer at the speeds {:.2f}. The times are for speed 1.",
                    fmt::join(costs.stage_speeds, ", ")));
  }
  const std::vector<std::size_t> stages = infer_stages(ranks, notes);
  check_repeated_ranks(ranks, std::ranges::max(stages) > 0, notes);
  fold_inner_remainders(ranks, stages);
  const auto layers = gather_layers(ranks, stages, costs.stage_speeds);
  const auto shared =
      std::ranges::count_if(layers, [](const auto& entry) { return entry.second.forward.size() > 1; });
  if (shared > 0)
    notes.push_back(fmt::format("Averaged {} layer(s) over the traces that hold them.", shared));
  note_gaps(layers, ranks[0].stage.has_value(), notes);
  costs.layers = list_costs(layers);
  if (const RankCosts& last = *std::ranges::max_element(ranks, {}, &RankCosts::stage);
      last.has_next_stage && costs.layers.back().kind != LayerKind::tail) {
    notes.push_back(fmt::format(
        "Stage {} sends to a later stage, whose layers are in no trace. Is a rank missing?", *last.stage));
  }
  for (const WantedName& name : wanted) extend_body(costs.layers, name, notes);
  return costs;
}

}  // namespace collectives::detail
