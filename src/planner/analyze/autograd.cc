#include "planner/analyze/autograd.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

namespace collectives::detail {
namespace {

constexpr auto thread_and_time = [](const Moment& moment) { return std::pair(moment.thread, moment.time); };
constexpr auto id_and_time = [](const Moment& moment) { return std::pair(moment.id, moment.time); };

/// Work that overlaps on several streams of a device keeps it busy only once. Each moment counts for the work
/// that began last, so a long transfer gets only what it does not hide behind computing.
void count_overlaps_once(const Trace& trace, std::deque<DeviceWork>& work) {
  if (std::ranges::all_of(work, [&](const DeviceWork& one) { return one.stream == work.front().stream; }))
    return;
  std::ranges::sort(work, {}, [&](const DeviceWork& one) {
    return std::tuple(trace.process_of(one.stream), one.start, -one.duration, one.correlation);
  });
  std::vector<std::pair<DeviceWork*, Nanos>> running;
  Nanos now = 0;
  const auto advance = [&](Nanos to) {
    for (; !running.empty(); running.pop_back()) {
      const auto [latest, end] = running.back();
      const Nanos until = std::max(now, std::min(end, to));
      latest->duration += until - now;
      now = until;
      if (end > to) break;
    }
    now = to;
  };
  constexpr Nanos never = std::numeric_limits<Nanos>::max();
  for (DeviceWork& one : work) {
    if (!running.empty() && trace.process_of(running.back().first->stream) != trace.process_of(one.stream))
      advance(never);
    advance(one.start);
    running.emplace_back(&one, one.start + std::exchange(one.duration, 0));
  }
  advance(never);
}

}  // namespace

DeviceTimes::DeviceTimes(Trace& trace) : launches_(std::exchange(trace.launches, {})) {
  std::deque<DeviceWork> work = std::exchange(trace.device_work, {});
  count_overlaps_once(trace, work);
  std::ranges::sort(work, {}, &DeviceWork::correlation);
  std::ranges::sort(launches_, {}, id_and_time);
  // A runtime call and the driver call inside it may share an id. The first takes the work.
  for (Moment& launch : launches_) {
    std::uint64_t sum = 0;
    for (; !work.empty() && work.front().correlation <= launch.id; work.pop_front()) {
      if (work.front().correlation == launch.id) sum += work.front().duration;
    }
    launch.id = static_cast<std::int64_t>(sum);
  }
  std::ranges::sort(launches_, {}, thread_and_time);
  for (std::uint64_t total = 0; Moment & launch : launches_)
    launch.id = static_cast<std::int64_t>(total += launch.id);
}

double DeviceTimes::launched(ThreadId thread, Nanos start, Nanos end) const {
  const auto total_before = [&](Nanos time) -> std::uint64_t {
    const auto next = std::ranges::lower_bound(launches_, std::pair(thread, time), {}, thread_and_time);
    return next == launches_.begin() ? 0 : std::prev(next)->id;
  };
  return static_cast<double>(total_before(end) - total_before(start));
}

double time_on_clock(const DeviceTimes* device, ThreadId thread, Nanos start, Nanos end) {
  return device != nullptr ? device->launched(thread, start, end) : static_cast<double>(end - start);
}

BackwardTimes::BackwardTimes(Trace& trace) : trace_(trace) {
  std::ranges::sort(trace.operators, {}, id_and_time);
}

/// Operators that make no node show the next number, so the last to bear one is its maker. Each thread counts
/// for itself: a nested node comes from an operator that `outer` ran again, and any other from before the
/// backward pass, when the engine's own thread was idle.
const Moment* BackwardTimes::find_operator(const GradientNode& node, const GradientNode* outer) const {
  constexpr int most_tries = 64;
  auto next =
      std::ranges::lower_bound(trace_.operators, std::pair(node.sequence, node.start), {}, id_and_time);
  const Moment* fallback = nullptr;
  for (int tries = 0; tries < most_tries && next != trace_.operators.begin(); ++tries) {
    const Moment& maker = *--next;
    if (maker.id != node.sequence) break;
    if (trace_.process_of(maker.thread) != trace_.process_of(node.thread)) continue;
    if ((maker.thread == node.thread) == (outer != nullptr)) return &maker;
    if (fallback == nullptr) fallback = &maker;
  }
  return fallback;
}

void BackwardTimes::visit_nodes(const CallIndex& index, std::uint16_t process,
                                const NodeVisitor& visit) const {
  const Moment* maker = nullptr;
  const GradientNode* outer = nullptr;
  const GradientNode* counted = nullptr;
  std::int64_t owner = -1;
  for (const GradientNode& node : trace_.gradient_nodes) {
    const auto lies_in = [&](const GradientNode* other) {
      return other != nullptr && other->thread == node.thread && node.start < other->end;
    };
    if (trace_.process_of(node.thread) != process || lies_in(counted)) continue;
    const bool is_nested = lies_in(outer);
    // The engine's span holds the node's own.
    if (is_nested && node.sequence == outer->sequence) continue;
    // Accumulating a weight's gradient has no number, and directly follows the node that computed it.
    if (node.sequence >= 0) {
      maker = find_operator(node, is_nested ? outer : nullptr);
      owner = maker != nullptr ? index.at(maker->thread, maker->time) : -1;
    }
    if (!is_nested) outer = &node;
    if (owner < 0) continue;
    counted = &node;
    visit(node, owner, maker->time);
  }
}

std::vector<double> BackwardTimes::of_calls(const LayerCalls& calls, const DeviceTimes* device) const {
  if (trace_.gradient_nodes.empty()) return {};
  const CallIndex index(calls);
  std::vector<double> times(calls.size(), -1);
  visit_nodes(index, trace_.process_of(calls.front().thread),
              [&](const GradientNode& node, std::size_t owner, Nanos) {
                double time = time_on_clock(device, node.thread, node.start, node.end);
                for (const std::uint32_t inner : index.within(node.thread, node.start, node.end)) {
                  time -= time_on_clock(device, node.thread, calls[inner].start, calls[inner].end());
                }
                times[owner] = std::max(times[owner], 0.0) + std::max(time, 0.0);
              });
  return times;
}

}  // namespace collectives::detail
