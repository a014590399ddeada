#include "pipeline/order.h"

#include <algorithm>

namespace collectives::detail {
namespace {

using pipeline::Schedule;
using pipeline::Step;

/// Micro-batches go through the chunks in rounds of about one for each stage. Those left over join the first
/// rounds, since a round that is too short would leave stages idle.
std::vector<int> round_sizes(int stages, int micro_batches) {
  const int rounds = std::max(micro_batches / stages, 1);
  std::vector<int> sizes(rounds, micro_batches / rounds);
  for (int round = 0; round < micro_batches % rounds; ++round) ++sizes[round];
  return sizes;
}

std::vector<Step> order_forwards(const std::vector<int>& rounds, int chunks) {
  std::vector<Step> forwards;
  for (int first = 0; const int size : rounds) {
    for (int chunk = 0; chunk < chunks; ++chunk) {
      for (int member = 0; member < size; ++member) {
        forwards.push_back({Step::Kind::forward, first + member, chunk});
      }
    }
    first += size;
  }
  return forwards;
}

/// After `warm_up` forwards, forwards and backwards take turns.
std::vector<Step> with_backwards(const std::vector<Step>& forwards, std::size_t warm_up, int chunks) {
  std::vector<Step> steps;
  for (std::size_t started = 0, done = 0; done < forwards.size(); ++done) {
    while (started < std::min(done + warm_up + 1, forwards.size())) steps.push_back(forwards[started++]);
    steps.push_back({Step::Kind::backward, forwards[done].micro_batch, chunks - 1 - forwards[done].chunk});
  }
  return steps;
}

/// The weights' passes run `lag` micro-batches behind the backwards.
std::vector<Step> with_weights_passes(const std::vector<Step>& others, int lag, int micro_batches) {
  std::vector<Step> steps;
  int next = 0;
  for (const Step& step : others) {
    steps.push_back(step);
    if (step.kind == Step::Kind::backward && step.micro_batch >= lag) {
      steps.push_back({Step::Kind::backward_weights, next++});
    }
  }
  while (next < micro_batches) steps.push_back({Step::Kind::backward_weights, next++});
  return steps;
}

}  // namespace

StepLists order_computations(Schedule schedule, int stages, int micro_batches, int chunks) {
  const std::vector<int> rounds = round_sizes(stages, micro_batches);
  StepLists lists(stages, order_forwards(rounds, chunks));
  if (schedule == Schedule::forward_only) return lists;
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<Step>& steps = lists[stage];
    const int later_stages = stages - 1 - stage;
    const std::size_t warm_up =
        schedule == Schedule::gpipe
            ? steps.size()
            : (is_ring(stages, chunks) ? 2 : 1) * later_stages + (chunks - 1) * rounds[0];
    steps = with_backwards(steps, warm_up, chunks);
    // ZB-H1 lags by the stage's number, so that no stage holds more micro-batches than the first does in
    // 1F1B.
    if (schedule == Schedule::zero_bubble) steps = with_weights_passes(steps, stage, micro_batches);
  }
  return lists;
}

int slots_taken(Schedule schedule, const Step& step) {
  if (schedule == Schedule::forward_only) return 0;
  const Step::Kind last =
      schedule == Schedule::zero_bubble ? Step::Kind::backward_weights : Step::Kind::backward;
  return step.kind == Step::Kind::forward ? 1 : step.kind == last ? -1 : 0;
}

std::vector<int> count_slots(Schedule schedule, const std::vector<Step>& steps, int chunks) {
  std::vector<int> held(chunks);
  std::vector<int> most(chunks);
  for (const Step& step : steps) {
    held[step.chunk] += slots_taken(schedule, step);
    most[step.chunk] = std::max(most[step.chunk], held[step.chunk]);
  }
  return most;
}

}  // namespace collectives::detail
