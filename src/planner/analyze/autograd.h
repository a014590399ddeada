// Times that PyTorch's profiler shows only through ids.
#pragma once

#include <functional>
#include <vector>

#include "planner/analyze/calls.h"

namespace collectives::detail {

/// Sums the device's work by the host calls that launched it.
class DeviceTimes {
 public:
  /// Takes the trace's launches and device work.
  explicit DeviceTimes(Trace& trace);

  /// In ns, for what `thread` launched from `start` until before `end`.
  double launched(ThreadId thread, Nanos start, Nanos end) const;

 private:
  /// By thread and time. Each `id` is the work of all launches up to it, modulo 2^64.
  std::deque<Moment> launches_;
};

/// In ns, of what `thread` does from `start` until `end`. `device` is null for the host's clock.
double time_on_clock(const DeviceTimes* device, ThreadId thread, Nanos start, Nanos end);

/// A gradient node bears the sequence number of the forward operator that made it, and so belongs to the call
/// that held that operator.
class BackwardTimes {
 public:
  /// `trace` has been through arrange_spans(), and must outlive this.
  explicit BackwardTimes(Trace& trace);

  /// In ns for each call, without recomputed layers, and negative where there is none. It is empty if the
  /// trace has no backward pass. `device` is null for the host's clock.
  std::vector<double> of_calls(const LayerCalls& calls, const DeviceTimes* device) const;

  /// Takes a node, the call that it belongs to, and the time of its operator in that call.
  using NodeVisitor = std::function<void(const GradientNode&, std::size_t, Nanos)>;
  /// Visits the nodes of the calls in `index`, by thread and time. No visited node lies inside another.
  void visit_nodes(const CallIndex& index, std::uint16_t process, const NodeVisitor& visit) const;

 private:
  const Moment* find_operator(const GradientNode& node, const GradientNode* outer) const;

  const Trace& trace_;
};

}  // namespace collectives::detail
