// Completes a rank's memory figures, and says what they lack.
#pragma once

#include <vector>

#include "planner/analyze/optimizer_state.h"
#include "planner/analyze/rank_costs.h"

namespace collectives::detail {

/// What one process's allocations say.
struct StepMemory {
  /// Adds the optimizer's state to the rank's layers, which have their memory from `places`. Sets the rank's
  /// working memory, and notes what the figures lack.
  void complete(RankCosts& rank) const;

  /// For each of StepWork's places. They are without optimizer state.
  std::vector<LayerMemory> places{};
  OptimizerState optimizer;
  bool trains = false;
  /// Some operator does not show the size of its weights.
  bool lacks_shapes = false;
  /// FSDP gathers weights and scatters gradients, so their sizes are not what a rank holds.
  bool is_sharded = false;
  /// DistributedDataParallel allocates its buckets before the trace begins.
  bool has_buckets = false;
  /// The peak of what the measured steps allocate and `places` leave out.
  double temporary = 0;
  /// The peak of all that the accelerators hold but for activations, or 0 on the host.
  double held = 0;
};

}  // namespace collectives::detail
