#pragma once

#include <collectives/plan.h>

#include <map>
#include <vector>

#include "pipeline/order.h"

namespace collectives::detail {

/// Each stage's steps for a batch of any length, within the slots that the plan's own count needs. Layers are
/// built with that many, and the planner has fitted that many into memory. If the schedule for
/// `micro_batches` would need more, the batch goes through in waves of the plan's count.
StepLists schedule_batch(const pipeline::Plan& plan, int micro_batches);

/// One stage's part of schedule_batch(), remembered for the lengths that it has seen lately.
class BatchSteps {
 public:
  BatchSteps() = default;
  /// The plan has been checked.
  BatchSteps(pipeline::Plan plan, int stage) : plan_(std::move(plan)), stage_(stage) {}

  const pipeline::Plan& plan() const noexcept { return plan_; }
  /// The list lasts until the next call.
  const std::vector<pipeline::Step>& of(int micro_batches);

 private:
  pipeline::Plan plan_;
  int stage_ = 0;
  std::map<int, std::vector<pipeline::Step>> known_;
};

}  // namespace collectives::detail
