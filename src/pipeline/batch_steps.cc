#include "pipeline/batch_steps.h"

#include <algorithm>
#include <functional>

namespace collectives::detail {
namespace {

/// Bounds the memory of a job whose batches keep changing in length.
constexpr std::size_t most_known_lengths = 16;

bool needs_more_slots(pipeline::Schedule schedule, int chunks, const StepLists& wanted,
                      const StepLists& planned) {
  for (std::size_t stage = 0; stage < wanted.size(); ++stage) {
    if (!std::ranges::equal(count_slots(schedule, wanted[stage], chunks),
                            count_slots(schedule, planned[stage], chunks), std::less_equal())) {
      return true;
    }
  }
  return false;
}

/// The last wave may be short. Leaving micro-batches out of an order adds no wait and takes no slot.
StepLists in_waves(const StepLists& wave, int wave_size, int micro_batches) {
  StepLists lists(wave.size());
  for (std::size_t stage = 0; stage < wave.size(); ++stage) {
    for (int first = 0; first < micro_batches; first += wave_size) {
      for (const pipeline::Step& step : wave[stage]) {
        const int micro_batch = first + step.micro_batch;
        if (micro_batch < micro_batches) lists[stage].push_back({step.kind, micro_batch, step.chunk});
      }
    }
  }
  return lists;
}

}  // namespace

StepLists schedule_batch(const pipeline::Plan& plan, int micro_batches) {
  const auto stages = static_cast<int>(plan.layers.size());
  const auto chunks = static_cast<int>(plan.layers[0].size());
  StepLists order = order_computations(plan.schedule, stages, micro_batches, chunks);
  if (micro_batches != plan.micro_batches) {
    const StepLists planned = order_computations(plan.schedule, stages, plan.micro_batches, chunks);
    if (needs_more_slots(plan.schedule, chunks, order, planned)) {
      order = in_waves(planned, plan.micro_batches, micro_batches);
    }
  }
  return add_exchanges(order, micro_batches, chunks);
}

const std::vector<pipeline::Step>& BatchSteps::of(int micro_batches) {
  if (const auto found = known_.find(micro_batches); found != known_.end()) return found->second;
  if (known_.size() == most_known_lengths) known_.clear();
  return known_[micro_batches] = std::move(schedule_batch(plan_, micro_batches)[stage_]);
}

}  // namespace collectives::detail
