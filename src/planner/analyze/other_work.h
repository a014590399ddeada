// The computing of a step that lies in no layer's span, such as a loss that is a function and not a module.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "planner/analyze/autograd.h"
#include "planner/analyze/passes.h"

namespace collectives::detail {

/// In ns.
struct CallTime {
  void add(const CallTime& other);

  double forward = 0;
  /// Negative if autograd has nothing of it.
  double backward = -1;
};

/// The times of one process's calls, with the work outside them.
struct StepWork {
  /// What one pass computes before its first body layer and after its last, outside the head and the tail.
  struct Remainder {
    std::int64_t step = 0;
    CallTime before{};
    CallTime after{};
  };

  /// A place is where work counts: a call, by its index, or behind those one end of a remainder.
  static constexpr std::uint32_t nowhere = std::numeric_limits<std::uint32_t>::max();
  std::size_t place_of_remainder(std::size_t pass, bool before) const {
    return calls.size() + 2 * pass + (before ? 0 : 1);
  }
  std::size_t count_places() const { return place_of_remainder(remainders.size(), true); }
  /// For a remainder's place.
  bool is_before_body(std::size_t place) const { return (place - calls.size()) % 2 == 0; }

  /// For each call. A body layer's includes what runs between it and the next.
  std::vector<CallTime> calls;
  /// For each call: it seemed a head or tail, but ran between two body layers, and so counts in the first.
  std::vector<bool> is_between;
  std::vector<Remainder> remainders;
  /// All the computing in the measured steps, in ns.
  double total = 0;
  /// The calls, then the operators outside them, and the place of each.
  std::deque<NamedSpan> spans{};
  std::vector<std::uint32_t> places{};
};

/// A forward call of a body layer in a measured step.
struct BodyCall {
  std::size_t call = 0;
  /// The body call before it is of an earlier layer.
  bool follows = false;
};

class StepWorkMeter {
 public:
  /// `device` is null for the host's clock. The arguments must outlive this.
  StepWorkMeter(const Trace& trace, TraceDialect dialect, const LayerCalls& calls, const StepWindows& steps,
                const DeviceTimes* device)
      : trace_(trace), dialect_(dialect), calls_(calls), steps_(steps), device_(device) {}

  /// An operator belongs to the model if it runs between two layers, inside the module that holds them, or
  /// gets a gradient. The rest, such as the optimizer's, counts only in the total.
  StepWork measure(const std::vector<BodyCall>& body, const ForwardPasses& passes,
                   const BackwardTimes& backward) const;

 private:
  bool is_of_process(ThreadId thread) const {
    return trace_.process_of(thread) == trace_.process_of(calls_.front().thread);
  }
  double time_of(const NamedSpan& span) const {
    return time_on_clock(device_, span.thread, span.start, span.end());
  }
  /// The calls and the gradient nodes.
  std::deque<NamedSpan> list_busy() const;
  std::deque<NamedSpan> list_outside(std::deque<NamedSpan>& busy) const;
  double total_of(const std::deque<NamedSpan>& busy, const std::deque<NamedSpan>& outside) const;

  const Trace& trace_;
  TraceDialect dialect_;
  LayerCalls calls_;
  const StepWindows& steps_;
  const DeviceTimes* device_;
};

}  // namespace collectives::detail
