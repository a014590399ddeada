// Times one step of a pipeline, many times over for different loads.
//
// A computation starts when its stage is free. A small message keeps its sender for its transfer time, and
// arrives a latency later. A large one starts when both stages have reached it, and keeps both until it
// arrives. That is how the runner behaves on CPUs.
#pragma once

#include <collectives/planner.h>

#include <cstdint>

#include "planner/load.h"

namespace collectives::detail {

struct TimedSpan {
  pipeline::Step::Kind kind = pipeline::Step::Kind::forward;
  int part = 0;
  int micro_batch = 0;
  double start = 0;
  double end = 0;
};

/// Whether a step is a lap of a stream, which is timed by a formula and not step by step.
inline bool is_stream(const pipeline::PlanRequest& request) {
  return request.schedule == pipeline::Schedule::forward_only &&
         request.objective == pipeline::Objective::throughput;
}

class Simulator {
 public:
  /// The request has been checked.
  explicit Simulator(const pipeline::PlanRequest& request);

  /// About what step_time() costs, in simple operations.
  std::int64_t effort() const { return std::ssize(events_) + std::ssize(latencies_); }

  double step_time(const PartLoads& loads) const;
  /// The chain of steps that decides step_time(). It holds for any loads that block wherever these do.
  LoadSum critical_path(const PartLoads& loads) const;
  /// The computations of one step. In a stream, those that cross its end go on at its start.
  std::vector<TimedSpan> spans(const PartLoads& loads) const;

  double peak_memory(int stage, const PartLoads& loads) const;
  /// The moment that decides peak_memory().
  LoadSum memory_at_peak(int stage, const PartLoads& loads) const;
  /// The most micro-batches whose activations a part ever holds.
  int most_held(int part) const { return most_held_[part]; }

 private:
  /// A computation, or an exchange together with its mirror.
  struct Event {
    pipeline::Step::Kind kind;
    int stage;
    int peer;
    /// What computes, or whose link `stage` sends over. The peer sends over that of `peer_part`. -1 is none.
    int part;
    int peer_part;
    int micro_batch;
  };

  /// When one side of an exchange ends, and what it waited for last.
  struct Finish {
    double time;
    bool after_peer = false;
    int part = -1;
    bool with_latency = false;
  };

  using Held = std::vector<int>;

  void merge(const std::vector<std::vector<pipeline::Step>>& lists);
  int part_sending(int stage, const pipeline::Step& exchange) const;
  void find_peaks(pipeline::Schedule schedule, const std::vector<pipeline::Step>& steps);

  Finish finish(const PartLoads& loads, double own, double peer, int sent, int received) const;
  /// Calls `visit(event, stage's clock, peer's clock)` before each event, and returns the last clocks.
  template <class Visit>
  std::vector<double> run(const PartLoads& loads, const Visit& visit) const;

  /// The time between two micro-batches that a stage of a stream needs.
  double stream_interval(int stage, const PartLoads& loads) const;
  double stream_round_trip(const PartLoads& loads) const;
  LoadSum stream_critical_path(const PartLoads& loads) const;
  std::vector<TimedSpan> stream_spans(const PartLoads& loads) const;

  double memory_holding(int stage, const Held& held, const PartLoads& loads) const;

  int stages_;
  int chunks_;
  int micro_batches_;
  bool streams_;
  /// By part.
  std::vector<double> latencies_;
  std::vector<int> most_held_;
  /// In an order in which nothing comes before what it waits for, whatever the loads.
  std::vector<Event> events_;
  /// By stage: how many micro-batches each chunk holds, at each moment that can be the peak.
  std::vector<std::vector<Held>> peaks_;
};

}  // namespace collectives::detail
