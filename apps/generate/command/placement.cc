#include "command/placement.h"

#include "base/errors.h"
#include "base/text.h"
#include "command/program.h"
#include "models/split.h"
#include "models/tensor_share.h"

namespace collectives::tools {
namespace {

/// Nothing if neither the launcher nor --stages says.
std::optional<int> wanted_stages(const GenerateFlags& flags, std::optional<int> ranks) {
  const int each = flags.tensor_parallel;
  if (!ranks) return flags.stages;
  if (flags.stages && *ranks != *flags.stages * each) {
    detail::throw_invalid("--stages is {}{}, but the launcher started {} ranks", *flags.stages,
                          each > 1 ? fmt::format(" and --tensor-parallel is {}", each) : "", *ranks);
  }
  if (*ranks % each != 0) {
    detail::throw_invalid("--tensor-parallel is {}, which does not divide the launcher's {} ranks", each,
                          *ranks);
  }
  return *ranks / each;
}

}  // namespace

pipeline::Plan first_plan(const GenerateFlags& flags, const detail::LlamaFiles& model,
                          std::optional<int> ranks, std::vector<std::string>& notes) {
  detail::check_tensor_parallel(model.config, flags.tensor_parallel);
  const std::optional<int> wanted = wanted_stages(flags, ranks);
  const int stages =
      wanted.value_or(std::max(static_cast<int>(flags.devices.size()) / flags.tensor_parallel, 1));
  pipeline::Plan plan = flags.has_plan_file()  ? detail::plan_from_file(model, flags.plan, notes)
                        : flags.plan == "even" ? detail::plan_even_layers(model, stages)
                                               : detail::plan_even_bytes(model, stages);
  if (wanted && std::ssize(plan.layers) != stages) {
    detail::throw_invalid("{}: \"stages\" has {} entries, but the job has {} stages", flags.plan,
                          plan.layers.size(), stages);
  }
  const auto needed = std::ssize(plan.layers) * flags.tensor_parallel;
  if (flags.devices.size() > 1 && std::ssize(flags.devices) != needed) {
    detail::throw_invalid("--device has {} entries, but must have 1 or one for each of the {} ranks",
                          flags.devices.size(), needed);
  }
  if (!ranks && needed > most_stages()) {
    detail::throw_invalid("the job would have {} ranks, but one host may have {}", needed, most_stages());
  }
  plan.micro_batches = flags.micro_batches.value_or(plan.micro_batches);
  return plan;
}

Placement place_on_survivors(const GenerateFlags& flags, const detail::LlamaFiles& model, int ranks) {
  const int each = std::min(flags.tensor_parallel, ranks);
  const int stages = std::min(ranks / each, static_cast<int>(model.config.layers));
  pipeline::Plan plan =
      flags.plan == "even" ? detail::plan_even_layers(model, stages) : detail::plan_even_bytes(model, stages);
  plan.micro_batches = flags.micro_batches.value_or(plan.micro_batches);
  return {plan, each};
}

std::string describe_recovery(const GenerateFlags& flags, const Placement& placement,
                              const std::vector<int>& lost_ranks) {
  std::vector<int> lost = lost_ranks;
  std::ranges::sort(lost);
  const std::size_t stages = placement.plan.layers.size();
  std::string text = fmt::format("going on without {}, with {} stage{}", detail::format_ranks(lost), stages,
                                 stages == 1 ? "" : "s");
  if (placement.tensor_parallel != flags.tensor_parallel) {
    text += fmt::format(
        "; --tensor-parallel is now {}, which rounds differently and may change the rest of the text",
        placement.tensor_parallel);
  }
  return text;
}

}  // namespace collectives::tools
