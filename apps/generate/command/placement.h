// Which ranks of `collectives generate` get which layers.
#pragma once

#include <collectives/plan.h>

#include "command/flags.h"
#include "models/llama_files.h"

namespace collectives::tools {

/// The split that the flags ask for. `ranks` is the size of the job, if it has been started.
pipeline::Plan first_plan(const GenerateFlags& flags, const detail::LlamaFiles& model,
                          std::optional<int> ranks, std::vector<std::string>& notes);

}  // namespace collectives::tools
