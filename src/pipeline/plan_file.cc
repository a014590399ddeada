#include <collectives/plan.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "base/errors.h"
#include "base/json.h"
#include "base/text.h"
#include "pipeline/counts.h"
#include "pipeline/layout.h"

namespace collectives::detail {
namespace {

using pipeline::Plan;
using pipeline::Recompute;

constexpr int plan_file_version = 1;
constexpr auto plan_file_keys =
    std::to_array<std::string_view>({"version", "schedule", "micro_batches", "stages"});
constexpr auto plan_stage_keys =
    std::to_array<std::string_view>({"layers", "chunks", "recompute", "recomputed"});

std::ptrdiff_t count_recomputed(const std::vector<Recompute>& modes) {
  return std::ssize(modes) - std::ranges::count(modes, Recompute::none);
}

std::vector<int> read_chunks(const JsonValue& field, int layers) {
  if (!field) return {layers};
  std::vector<int> chunks;
  for (const JsonValue& chunk : field.items()) chunks.push_back(chunk.whole_number(0, largest_plan_count));
  if (const auto sum = std::accumulate(chunks.begin(), chunks.end(), 0LL); sum != layers) {
    throw_invalid("{} adds up to {}, but the stage has {} layers", field.name(), sum, layers);
  }
  return chunks;
}

std::vector<Recompute> read_modes(const JsonValue& stage, int layers) {
  const JsonValue list = stage["recompute"];
  const JsonValue recomputed = stage["recomputed"];
  const int count = recomputed ? recomputed.whole_number(0, layers) : 0;
  std::vector<Recompute> modes;
  if (!list) {
    modes.resize(count, Recompute::full);
    modes.resize(layers, Recompute::none);
    return modes;
  }
  for (const JsonValue& mode : list.items()) {
    modes.push_back(static_cast<Recompute>(parse_choice(mode.name(), mode.text(), recompute_names)));
  }
  if (std::ssize(modes) != layers) {
    throw_invalid("{} has {} modes, but the stage has {} layers", list.name(), modes.size(), layers);
  }
  if (recomputed && count != count_recomputed(modes)) {
    recomputed.refuse(fmt::format("{}, as in {}", count_recomputed(modes), list.name()));
  }
  return modes;
}

Plan read_plan(const JsonValue& root) {
  Plan plan;
  if (const JsonValue version = root["version"]) version.whole_number(plan_file_version, plan_file_version);
  root.refuse_near_misses(plan_file_keys);
  if (const JsonValue name = root["schedule"]) plan.schedule = pipeline::parse_schedule(name.text());
  if (const JsonValue count = root["micro_batches"])
    plan.micro_batches = count.whole_number(1, largest_plan_count);
  std::vector<std::vector<Recompute>> modes;
  int total = 0;
  for (const JsonValue& stage : root["stages"].items()) {
    stage.refuse_near_misses(plan_stage_keys);
    const int layers = stage["layers"].whole_number(0, largest_plan_count);
    check_plan_count("the number of layers", total += layers, 0);
    plan.layers.push_back(read_chunks(stage["chunks"], layers));
    modes.push_back(read_modes(stage, layers));
  }
  pipeline::validate(plan);

  std::vector<int> taken(modes.size());
  for (std::size_t chunk = 0; chunk < plan.layers[0].size(); ++chunk) {
    for (std::size_t stage = 0; stage < modes.size(); ++stage) {
      for (int left = plan.layers[stage][chunk]; left > 0; --left) {
        plan.recompute.push_back(modes[stage][taken[stage]++]);
      }
    }
  }
  if (count_recomputed(plan.recompute) == 0) plan.recompute.clear();
  return plan;
}

std::string write_stage(const std::vector<int>& chunks, const std::vector<Recompute>& modes) {
  std::string text = fmt::format(R"("layers": {}, "recomputed": {})", modes.size(), count_recomputed(modes));
  if (chunks.size() > 1) text += fmt::format(R"(, "chunks": [{}])", fmt::join(chunks, ", "));
  if (count_recomputed(modes) == 0) return text;
  std::vector<std::string_view> names(modes.size());
  std::ranges::transform(modes, names.begin(), [](Recompute mode) { return to_string(mode); });
  return text + fmt::format(R"(, "recompute": ["{}"])", fmt::join(names, R"(", ")"));
}

}  // namespace
}  // namespace collectives::detail

namespace collectives::pipeline {

std::string to_json(const Plan& plan) {
  validate(plan);
  std::vector<std::vector<Recompute>> modes(plan.layers.size());
  for (std::size_t chunk = 0, index = 0; chunk < plan.layers[0].size(); ++chunk) {
    for (std::size_t stage = 0; stage < modes.size(); ++stage) {
      for (int left = plan.layers[stage][chunk]; left > 0; --left) {
        modes[stage].push_back(plan.recompute.empty() ? Recompute::none : plan.recompute[index++]);
      }
    }
  }
  std::string text = fmt::format(R"({{"version": {}, "schedule": "{}", "micro_batches": {}, "stages": [)",
                                 detail::plan_file_version, to_string(plan.schedule), plan.micro_batches);
  for (std::size_t stage = 0; stage < modes.size(); ++stage) {
    text += fmt::format("{}\n  {{{}}}", stage == 0 ? "" : ",",
                        detail::write_stage(plan.layers[stage], modes[stage]));
  }
  return text + "\n]}\n";
}

Plan parse_plan(std::string_view json, std::string_view source) {
  return detail::read_json("plan", source, json, detail::read_plan);
}

Plan load_plan(const std::string& path) { return parse_plan(detail::read_small_file("plan", path), path); }

}  // namespace collectives::pipeline
