#include "planner/analyze/allocations.h"

#include <optional>

namespace collectives::detail {

AllocationTable::AllocationTable(Trace& trace) : trace_(trace) {
  MemoryRecords& records = trace.memory;
  std::deque<MemoryEvent> events = std::exchange(records.events, {});
  if (events.empty() || records.unreadable > 0) return;
  keep_outermost(records.weight_uses);
  keep_outermost(records.optimizer_steps);
  const auto place_of = [&](const MemoryEvent& event) {
    return std::tuple(trace.process_of(event.thread), event.device, event.address);
  };
  std::ranges::sort(events, {}, [&](const MemoryEvent& event) {
    return std::tuple(place_of(event), event.time, event.order);
  });
  for (std::optional<MemoryEvent> last; !events.empty(); events.pop_front()) {
    const MemoryEvent& event = events.front();
    const auto bytes = static_cast<double>(event.bytes);
    if (last && last->bytes > 0 && place_of(*last) == place_of(event)) {
      // If the event is another allocation, the release went unrecorded.
      blocks_.back().end = event.time;
      blocks_.back().freeing_thread = event.thread;
    } else if (bytes < 0) {
      blocks_.push_back({-max_trace_time, event.time, -bytes, event.thread, event.thread, event.device});
    }
    if (bytes > 0) blocks_.push_back({event.time, max_trace_time, bytes, event.thread, 0, event.device});
    last = event;
  }
}

Allocations AllocationTable::of_process(std::uint16_t process) const {
  return std::ranges::equal_range(blocks_, process, {},
                                  [&](const Allocation& block) { return trace_.process_of(block.thread); });
}

void LiveBytes::add(Nanos start, Nanos end, double bytes) {
  steps_.emplace_back(start, bytes);
  steps_.emplace_back(end, -bytes);
}

void LiveBytes::sum_up() {
  std::ranges::sort(steps_);
  for (double total = 0; auto& [time, bytes] : steps_) bytes = total += bytes;
}

double LiveBytes::at(Nanos time) const {
  const auto next = std::ranges::lower_bound(steps_, time, {}, &std::pair<Nanos, double>::first);
  return next == steps_.begin() ? 0 : std::max(std::prev(next)->second, 0.0);
}

double LiveBytes::peak_from(Nanos time) const {
  double peak = at(time);
  for (const auto& [when, bytes] : steps_) peak = when >= time ? std::max(peak, bytes) : peak;
  return peak;
}

}  // namespace collectives::detail
