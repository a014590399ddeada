// A plan as other frameworks' settings.
#include <collectives/planner.h>
#include <fmt/format.h>

#include <array>
#include <span>

#include "base/errors.h"
#include "planner/layer_table.h"

namespace collectives::pipeline {
namespace {

ExportedPlan export_to_vllm(const Plan& plan) {
  if (plan.layers[0].size() > 1) {
    detail::throw_invalid("vLLM takes one chunk on each stage, but the plan has {}", plan.layers[0].size());
  }
  std::vector<int> counts(plan.layers.size());
  for (std::size_t stage = 0; stage < counts.size(); ++stage) counts[stage] = plan.layers[stage][0];
  return {fmt::format("VLLM_PP_LAYER_PARTITION={}\n", fmt::join(counts, ","))};
}

/// What MindFormers' three lists must each cover for a layer to have this mode.
std::array<bool, 3> mindformers_lists(Recompute mode) {
  return {mode == Recompute::full, mode == Recompute::selective || mode >= Recompute::both,
          mode >= Recompute::communication};
}

/// An offset is a chunk's layers less the whole number that all would have in an even split. The other lists
/// each count layers from the start of a chunk, and full recompute goes before the others.
ExportedPlan export_to_mindformers(const Plan& plan) {
  const std::vector<int> ends = detail::part_ends(plan.layers);
  const auto parts = static_cast<int>(ends.size());
  const auto stages = static_cast<int>(plan.layers.size());
  std::vector<int> offsets;
  std::array<std::vector<int>, 3> counts;
  bool is_exact = true;
  for (int part = 0, begin = 0; part < parts; begin = ends[part++]) {
    offsets.push_back(ends[part] - begin - ends.back() / parts);
    for (std::size_t list = 0; list < counts.size(); ++list) {
      int& count = counts[list].emplace_back();
      for (int index = begin; index < ends[part] && !plan.recompute.empty(); ++index) {
        if (!mindformers_lists(plan.recompute[index])[list]) continue;
        is_exact = is_exact && count == index - begin;
        count = index - begin + 1;
      }
    }
  }
  ExportedPlan exported;
  if (!is_exact) {
    exported.notes.emplace_back(
        "MindFormers recomputes the first layers of a stage, so these lists recompute more layers than the "
        "plan");
  }
  const auto by_chunk = [&](std::span<const int> values) {
    std::vector<std::string> rows;
    for (; !values.empty(); values = values.subspan(stages)) {
      rows.push_back(fmt::format("[{}]", fmt::join(values.first(stages), ", ")));
    }
    return rows.size() == 1 ? rows[0] : fmt::format("[{}]", fmt::join(rows, ", "));
  };
  exported.text = fmt::format(
      "offset: {}\npp_interleave_num: {}\nrecompute: {}\nselect_recompute: {}\nselect_comm_recompute: {}\n",
      by_chunk(offsets), parts / stages, by_chunk(counts[0]), by_chunk(counts[1]), by_chunk(counts[2]));
  return exported;
}

}  // namespace

ExportedPlan export_plan(const Plan& plan, Framework framework) {
  validate(plan);
  if (framework == Framework::vllm) return export_to_vllm(plan);
  if (framework == Framework::mindformers) return export_to_mindformers(plan);
  detail::throw_invalid("the framework is {}, which is no Framework", static_cast<int>(framework));
}

}  // namespace collectives::pipeline
