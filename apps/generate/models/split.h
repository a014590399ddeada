// Which decoder layers each stage of a generation gets.
#pragma once

#include <collectives/plan.h>

#include <string>
#include <vector>

#include "models/memory_use.h"

namespace collectives::detail {

/// Each of these is forward-only, with a micro-batch in flight for each stage. More stages than layers is
/// invalid_argument.
pipeline::Plan plan_even_layers(const LlamaFiles& model, int stages);
/// Decoding takes about as long as reading the weights, so this balances their bytes. The output head counts,
/// and the embedding, which stays on disk, does not.
pipeline::Plan plan_even_bytes(const LlamaFiles& model, int stages);

/// Moves layers off the stages that lack the memory for them. `rooms` has an entry for each rank. If no split
/// fits, it throws `unavailable`.
pipeline::Plan fit_plan(const LlamaFiles& model, pipeline::Plan plan, std::span<const RankRoom> rooms,
                        const BatchLimits& limits);

/// The split of a plan file, and its micro-batches if it has more than one. Throws invalid_argument, naming
/// the file and the field, if it does not fit the model. What else the file asks for is told in `notes`.
pipeline::Plan plan_from_file(const LlamaFiles& model, const std::string& path,
                              std::vector<std::string>& notes);

}  // namespace collectives::detail
