#include "command/placement.h"

#include "base/errors.h"
#include "models/split.h"

namespace collectives::tools {

pipeline::Plan first_plan(const GenerateFlags& flags, const detail::LlamaFiles& model,
                          std::optional<int> ranks, std::vector<std::string>& notes) {
  if (ranks && flags.stages && ranks != flags.stages) {
    detail::throw_invalid("--stages is {}, but the launcher started {} ranks", *flags.stages, *ranks);
  }
  const std::optional<int> wanted = ranks ? ranks : flags.stages;
  const int stages = wanted.value_or(static_cast<int>(flags.devices.size()));
  pipeline::Plan plan = flags.has_plan_file()  ? detail::plan_from_file(model, flags.plan, notes)
                        : flags.plan == "even" ? detail::plan_even_layers(model, stages)
                                               : detail::plan_even_bytes(model, stages);
  if (wanted && std::ssize(plan.layers) != stages) {
    detail::throw_invalid("{}: \"stages\" has {} entries, but the job has {} stages", flags.plan,
                          plan.layers.size(), stages);
  }
  if (flags.devices.size() > 1 && flags.devices.size() != plan.layers.size()) {
    detail::throw_invalid("--device has {} entries, but must have 1 or one for each of the {} stages",
                          flags.devices.size(), plan.layers.size());
  }
  plan.micro_batches = flags.micro_batches.value_or(plan.micro_batches);
  return plan;
}

}  // namespace collectives::tools
