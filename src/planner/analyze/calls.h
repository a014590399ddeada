// The spans that are calls of the chosen layers.
#pragma once

#include <cstdint>
#include <ranges>
#include <span>
#include <utility>
#include <vector>

#include "planner/analyze/choice.h"

namespace collectives::detail {

/// The calls of one process's layers, sorted by their start.
using LayerCalls = std::ranges::subrange<std::deque<NamedSpan>::iterator>;

/// Leaves only the layers' calls in `trace.spans`, sorted by process and start. The rest goes to
/// `trace.other_work` and `trace.outer_modules`, where it is needed. In the scope dialects, the spans of a
/// process all get one thread.
void keep_layer_calls(Trace& trace, TraceDialect dialect);

/// Looks up spans that do not overlap, by thread and time.
class CallIndex {
 public:
  explicit CallIndex(const LayerCalls& calls);

  /// The call that was running, or -1.
  std::int64_t at(ThreadId thread, Nanos time) const;
  /// The calls that start in [start, end).
  std::span<const std::uint32_t> within(ThreadId thread, Nanos start, Nanos end) const;

 private:
  std::pair<ThreadId, Nanos> key(std::uint32_t call) const {
    return {calls_[call].thread, calls_[call].start};
  }

  LayerCalls calls_;
  std::vector<std::uint32_t> order_;
};

}  // namespace collectives::detail
