// Blocks of memory, from their allocation to their release.
#pragma once

#include <algorithm>
#include <deque>
#include <ranges>
#include <tuple>
#include <utility>

#include "planner/analyze/trace.h"

namespace collectives::detail {

struct Allocation {
  /// -max_trace_time if the block is older than the trace.
  Nanos start = -max_trace_time;
  /// max_trace_time if it outlives the trace.
  Nanos end = max_trace_time;
  double bytes = 0;
  ThreadId thread = 0;
  ThreadId freeing_thread = 0;
  MemoryDevice device = host_memory;
};

using Allocations = std::ranges::subrange<std::deque<Allocation>::const_iterator>;

class AllocationTable {
 public:
  /// Takes the trace's memory events, and sorts its other memory records for running_at(). The table is empty
  /// if any event was unreadable, because the rest would give figures that are too low.
  explicit AllocationTable(Trace& trace);

  Allocations of_process(std::uint16_t process) const;

 private:
  const Trace& trace_;
  std::deque<Allocation> blocks_;
};

/// How much some blocks hold over time.
class LiveBytes {
 public:
  void add(Nanos start, Nanos end, double bytes);
  void add(const Allocation& block) { add(block.start, block.end, block.bytes); }
  /// Call it once, between the last add() and the first question.
  void sum_up();

  /// Just before `time`.
  double at(Nanos time) const;
  double peak_from(Nanos time) const;

 private:
  /// A time and a change, or after sum_up() the total.
  std::deque<std::pair<Nanos, double>> steps_;
};

/// Sorts records that have a `thread`, a `start` and an `end`, and drops those that begin inside another.
template <class Records>
void keep_outermost(Records& records) {
  using Record = Records::value_type;
  std::ranges::sort(records, {},
                    [](const Record& one) { return std::tuple(one.thread, one.start, -one.end); });
  std::size_t kept = 0;
  for (const Record& record : records) {
    if (kept == 0 || records[kept - 1].thread != record.thread || record.start >= records[kept - 1].end)
      records[kept++] = record;
  }
  records.resize(kept);
}

/// The record that `thread` was in, or null. `records` are sorted by thread and start, and do not overlap.
template <class Records, class Record = Records::value_type>
const Record* running_at(const Records& records, ThreadId thread, Nanos time) {
  const auto after = std::ranges::upper_bound(records, std::pair(thread, time), {}, [](const Record& one) {
    return std::pair(one.thread, one.start);
  });
  if (after == records.begin()) return nullptr;
  const Record& record = *std::prev(after);
  return record.thread == thread && time < record.end ? &record : nullptr;
}

}  // namespace collectives::detail
