#pragma once

#include <collectives/pipeline.h>

#include <deque>
#include <string>
#include <vector>

#include "base/clock.h"
#include "pipeline/streams.h"

namespace collectives::detail {

/// Times a stage's work, for its statistics and its trace. Work on a GPU is timed by events, which are read
/// once they have happened, so the host never waits for them.
class StageMeter {
 public:
  using Total = std::chrono::nanoseconds;

  /// What the trace calls a stretch of work. See docs/tracing.md.
  struct Span {
    std::string name{};
    std::string_view category{};
    /// The arguments' names and texts are literals.
    std::vector<TraceArgument> arguments{};
  };

  /// Where the work runs.
  enum class Track { host, computing, previous_lane, next_lane };

  /// Spans go into the trace of `group`, if it has one.
  StageMeter(const StageStreams& streams, const Communicator& group)
      : streams_(streams), group_(group), is_tracing_(group.is_tracing()) {}

  /// Runs `work` and adds its time to `total`, if there is one. `describe` returns its Span, and is called
  /// after it, only for a trace.
  template <class Describe, class Work>
  void measure(Track track, Total* total, const Describe& describe, const Work& work) {
    if ((total == nullptr && !is_tracing_) || is_captured(track)) return work();
    const TimePoint start = Clock::now();
    Interval* const interval = begin(track, total);
    work();
    const TimePoint finish = Clock::now();
    end(interval, total, start, finish, is_tracing_ ? describe() : Span());
  }

  /// Counts the GPU's work that has finished.
  void collect();

  pipeline::StageStatistics totals;

 private:
  /// An event and when it happened, which sets the GPU's clock by the host's.
  struct Anchor {
    Event event{};
    TimePoint time{};
  };
  struct Interval {
    enum class State { spare, open, pending };

    Event start{};
    Event end{};
    State state = State::spare;
    Track track = Track::computing;
    Total* total = nullptr;
    Span span{};
    Anchor anchor{};
  };

  Stream stream_of(Track track) const;
  bool is_captured(Track track) const;
  /// Null for work on the host.
  Interval* begin(Track track, Total* total);
  void end(Interval* interval, Total* total, TimePoint start, TimePoint finish, Span span);

  const StageStreams& streams_;
  Communicator group_;
  bool is_tracing_;
  std::deque<Interval> intervals_;
  OwnedStream idle_stream_;
  Anchor anchor_;
};

}  // namespace collectives::detail
