#include <collectives/plan.h>

#include "base/errors.h"
#include "base/names.h"
#include "pipeline/counts.h"
#include "pipeline/layout.h"

namespace collectives::pipeline {

using detail::check_plan_count;
using detail::throw_invalid;

std::string_view to_string(Recompute mode) noexcept { return detail::name_in(detail::recompute_names, mode); }

std::vector<std::vector<int>> split_evenly(int layers, int stages, int chunks) {
  check_plan_count("the number of layers", layers, 1);
  check_plan_count("the number of stages", stages, 1);
  check_plan_count("the number of chunks", chunks, 1);
  if (1LL * stages * chunks > layers) {
    throw_invalid("{} layers cannot be split over {} stages{}, since each needs one; use fewer", layers,
                  stages, chunks > 1 ? fmt::format(" of {} chunks", chunks) : "");
  }
  const int parts = stages * chunks;
  std::vector<std::vector<int>> split(stages);
  for (int part = 0; part < parts; ++part) {
    split[part % stages].push_back(layers / parts + (part < layers % parts ? 1 : 0));
  }
  return split;
}

void validate(const Plan& plan) {
  const auto stages = static_cast<int>(plan.layers.size());
  const int chunks = plan.layers.empty() ? 1 : static_cast<int>(plan.layers[0].size());
  long long total = 0;
  for (int stage = 0; stage < stages; ++stage) {
    if (std::ssize(plan.layers[stage]) != chunks) {
      throw_invalid("stage {} has {} chunks and stage 0 has {}, but all stages need the same number", stage,
                    plan.layers[stage].size(), chunks);
    }
    for (int chunk = 0; chunk < chunks; ++chunk) {
      // The ends of the model may hold just its head or its tail.
      const bool is_end = (stage == 0 && chunk == 0) || (stage == stages - 1 && chunk == chunks - 1);
      const std::string place = chunks > 1 ? fmt::format("chunk {} of ", chunk) : "";
      check_plan_count(fmt::format("the number of layers in {}stage {}", place, stage),
                       plan.layers[stage][chunk], is_end ? 0 : 1);
      total += plan.layers[stage][chunk];
    }
  }
  detail::check_schedule(plan.schedule, stages, plan.micro_batches, chunks);
  check_plan_count("the number of layers", total, 0);
  if (!plan.recompute.empty() && std::ssize(plan.recompute) != total) {
    throw_invalid("recompute has {} modes, but must be empty or have one for each of the {} body layers",
                  plan.recompute.size(), total);
  }
  for (const Recompute mode : plan.recompute) {
    if (static_cast<std::size_t>(mode) >= detail::recompute_names.size()) {
      throw_invalid("recompute holds {}, which is no Recompute", static_cast<int>(mode));
    }
  }
}

}  // namespace collectives::pipeline
