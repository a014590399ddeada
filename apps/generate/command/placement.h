// Which ranks of `collectives generate` get which layers.
#pragma once

#include <collectives/plan.h>

#include "command/flags.h"
#include "models/llama_files.h"

namespace collectives::tools {

struct Placement {
  pipeline::Plan plan;
  int tensor_parallel = 1;

  int ranks() const noexcept { return static_cast<int>(plan.layers.size()) * tensor_parallel; }
};

/// The split that the flags ask for. `ranks` is the size of the job, if it has been started.
pipeline::Plan first_plan(const GenerateFlags& flags, const detail::LlamaFiles& model,
                          std::optional<int> ranks, std::vector<std::string>& notes);

/// For fewer ranks than the job began with. It keeps --tensor-parallel if there are enough for one stage,
/// since another number would round differently, and so may leave some out.
Placement place_on_survivors(const GenerateFlags& flags, const detail::LlamaFiles& model, int ranks);

/// What the user is told of it.
std::string describe_recovery(const GenerateFlags& flags, const Placement& placement,
                              const std::vector<int>& lost_ranks);

}  // namespace collectives::tools
