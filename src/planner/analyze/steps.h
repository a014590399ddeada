#pragma once

#include <cstdint>
#include <vector>

#include "planner/analyze/calls.h"

namespace collectives::detail {

struct StepWindows {
  struct Window {
    Nanos start = 0;
    Nanos end = 0;
  };

  /// The step that a call belongs to, or -1. Without `measured`, every call is in step 0.
  std::int64_t step_of(const NamedSpan& call) const;

  /// In order, after the warm-up. Empty if the trace shows no steps.
  std::vector<Window> measured;
  std::int64_t warm_up = 0;
  /// The steps run from mark to mark. A mark lies inside a layer, so a call is of the step in which it ends.
  bool are_marks = false;
};

/// Sorts the trace's steps and marks by process, for find_steps().
void sort_steps(Trace& trace);

/// `calls` are not empty.
StepWindows find_steps(const Trace& trace, TraceDialect dialect, const LayerCalls& calls);

}  // namespace collectives::detail
