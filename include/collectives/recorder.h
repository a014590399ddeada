// Looking at what a group has been doing.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace collectives {

namespace detail {
class Tracer;
}

/// One of a rank's recent calls. See Communicator::recent_calls().
struct CallRecord {
  enum class State {
    running,
    returned,  ///< For isend, irecv and calls on CUDA buffers, the operation itself may still be going on.
    refused,   ///< It threw invalid_argument.
    failed,
  };

  /// A collective's number in its group, from 1, as errors show it; 0 for other calls.
  std::uint64_t sequence = 0;
  /// Such as "all_reduce(float32 x 4096, sum)".
  std::string call;
  State state = State::running;
};

/// A number that a span is marked with, such as {"step", 7}.
struct TraceArgument {
  std::string_view name;
  std::int64_t value = 0;
  /// Takes the place of `value`, unless it is empty.
  std::string_view text{};
};

/// A span that has ended. See Communicator::trace_event().
struct TraceEvent {
  std::string_view name;
  std::string_view category = "user_annotation";
  std::span<const TraceArgument> arguments{};
  std::chrono::steady_clock::time_point start{};
  std::chrono::steady_clock::time_point end{};
  /// The row in the viewer. 0 is the calling thread's.
  int track = 0;
};

/// Puts a span from its making to its destruction into the trace. See Communicator::trace_span().
class [[nodiscard]] TraceSpan {
 public:
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;
  ~TraceSpan();

 private:
  friend class Communicator;
  TraceSpan(std::shared_ptr<detail::Tracer> tracer, std::string name, std::string category,
            std::string arguments);

  std::shared_ptr<detail::Tracer> tracer_;
  std::string name_;
  std::string category_;
  std::string arguments_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace collectives
