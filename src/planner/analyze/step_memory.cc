#include "planner/analyze/step_memory.h"

#include <fmt/core.h>

#include "base/text.h"

namespace collectives::detail {

void StepMemory::complete(RankCosts& rank) const {
  double gradients = 0;
  bool has_frozen_weights = false;
  std::set<std::string> unknown;
  for (MeasuredLayer& layer : rank.layers) {
    LayerMemory& memory = *layer.memory;
    // A body layer in which no weight shows has them in operators that we do not know.
    if (layer.kind == pipeline::LayerKind::body && memory.weights == 0) memory.weights.reset();
    if (!memory.weights) unknown.insert(layer.name);
    gradients += memory.gradients - memory.tied;
    has_frozen_weights = has_frozen_weights || memory.weights > memory.gradients;
  }
  const auto note = [&](bool applies, std::string_view text) {
    if (applies) rank.notes.emplace_back(text);
  };
  const std::optional<double> multiple =
      gradients > 0 && !is_sharded ? optimizer.multiple_of(gradients, rank.notes) : std::optional(0.0);
  const double states = multiple.value_or(0);
  double counted = 0;
  bool is_whole = true;
  for (MeasuredLayer& layer : rank.layers) {
    LayerMemory& memory = *layer.memory;
    if (is_sharded || (memory.gradients > 0 && !multiple)) memory.weights.reset();
    memory.optimizer_state = states * memory.gradients;
    counted += memory.parameters().value_or(0) - (2 + states) * memory.tied;
    is_whole = is_whole && memory.weights;
  }
  rank.working_memory = std::max(temporary, is_whole ? held - counted : 0);

  if (is_sharded) {
    rank.notes.emplace_back(
        "memory_parameter is left out, because FSDP hides how much of a layer a rank holds. Record the "
        "model without it.");
    return;
  }
  for (const std::string& name : unknown) {
    rank.notes.push_back(fmt::format(
        "memory_parameter is left out for {}, whose weights get no gradient and do not show their size. {}",
        quote(name),
        lacks_shapes ? "Record with record_shapes=True, or add it yourself." : "Add it yourself."));
  }
  note(has_buckets && trains,
       "DistributedDataParallel keeps a second copy of the gradients, unless gradient_as_bucket_view is set. "
       "memory_parameter does not count it.");
  note(!trains,
       "The trace has no backward pass, so memory_parameter holds weights alone, and serves only the "
       "forward-only schedule. To plan for training, record whole training steps.");
  note(lacks_shapes && unknown.empty(),
       "Some operators do not show their shapes, so a weight counts only if it gets a gradient. If any is "
       "frozen, record with record_shapes=True.");
  note(has_frozen_weights,
       "Weights without a gradient count only where PyTorch's linear, convolution, embedding and norm "
       "operators take them. Add any others to memory_parameter.");
}

}  // namespace collectives::detail
