// How much an optimizer keeps for each byte of gradient.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "planner/analyze/allocations.h"

namespace collectives::detail {

/// An optimizer allocates its state in its first step. Where the trace begins later, its class tells.
class OptimizerState {
 public:
  /// `trace` has been through an AllocationTable, and must outlive this.
  OptimizerState(const Trace& trace, std::uint16_t process);

  /// For a block that no layer allocated. Returns whether it is state, and counts it if so.
  bool claim(const Allocation& block);
  /// For an operator that no layer ran.
  void notice(const OptionSign& sign);

  /// The state as a multiple of `gradients`, which is above 0. Empty if the trace cannot tell. Appends where
  /// the figure comes from, or what to record, to `notes`.
  std::optional<double> multiple_of(double gradients, std::vector<std::string>& notes) const;

 private:
  struct Optimizer {
    Nanos first_step = max_trace_time;
    bool allocates_in_first_step = false;
    std::set<OptimizerOption> options;
  };

  const Trace& trace_;
  std::map<LabelId, Optimizer> optimizers_;
  double bytes_ = 0;
};

}  // namespace collectives::detail
