#include "planner/simulator.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <stdexcept>
#include <utility>

#include "pipeline/order.h"

namespace collectives::detail {

using pipeline::Step;

Simulator::Simulator(const pipeline::PlanRequest& request)
    : stages_(static_cast<int>(request.stages.size())),
      chunks_(request.chunks),
      micro_batches_(request.micro_batches),
      streams_(is_stream(request)),
      most_held_(static_cast<std::size_t>(stages_) * chunks_) {
  for (int part = 0; part < stages_ * chunks_; ++part) {
    latencies_.push_back(stages_ > 1 ? request.stages[part % stages_].link_latency : 0);
  }
  if (request.schedule == pipeline::Schedule::forward_only) peaks_.assign(stages_, {Held(chunks_)});
  if (streams_) return;
  const auto lists = make_schedule(request.schedule, stages_, micro_batches_, chunks_);
  merge(lists);
  while (std::ssize(peaks_) < stages_) find_peaks(request.schedule, lists[peaks_.size()]);
}

void Simulator::merge(const std::vector<std::vector<Step>>& lists) {
  std::vector<std::size_t> next(stages_);
  const auto step_of = [&](int stage) {
    return next[stage] < lists[stage].size() ? &lists[stage][next[stage]] : nullptr;
  };
  // Taking one step from each stage in turn puts independent events side by side, where they overlap in the
  // processor.
  for (bool moved = true; std::exchange(moved, false);) {
    for (int stage = 0; stage < stages_; ++stage) {
      const Step* step = step_of(stage);
      if (step == nullptr) continue;
      if (step->kind == Step::Kind::exchange) {
        const int peer = step->messages[0].peer;
        const Step* mirror = step_of(peer);
        if (mirror == nullptr || mirror->messages.empty() || mirror->messages[0].peer != stage) continue;
        events_.push_back(
            {step->kind, stage, peer, part_sending(stage, *step), part_sending(peer, *mirror), 0});
        ++next[peer];
      } else {
        events_.push_back({step->kind, stage, stage, step->chunk * stages_ + stage, -1, step->micro_batch});
      }
      ++next[stage];
      moved = true;
    }
  }
  for (int stage = 0; stage < stages_; ++stage) {
    if (step_of(stage) != nullptr) throw std::logic_error("the stages' steps wait for each other");
  }
}

int Simulator::part_sending(int stage, const Step& exchange) const {
  const auto sent = std::ranges::find(exchange.messages, true, &pipeline::Message::is_send);
  if (sent == exchange.messages.end()) return -1;
  return sent->chunk * stages_ + stage - (sent->kind == pipeline::Message::Kind::gradients ? 1 : 0);
}

void Simulator::find_peaks(pipeline::Schedule schedule, const std::vector<Step>& steps) {
  const auto stage = static_cast<int>(peaks_.size());
  std::set<Held> peaks;
  Held held(chunks_);
  // While forwards of one chunk take turns with backwards of one chunk, memory changes at a steady rate, and
  // only the two ends of that stretch can be the peak.
  std::vector<std::pair<bool, int>> work;
  for (const Step& step : steps) {
    if (const int taken = slots_taken(schedule, step); taken != 0) work.emplace_back(taken > 0, step.chunk);
  }
  for (std::size_t at = 0; at < work.size(); ++at) {
    const auto [is_forward, chunk] = work[at];
    held[chunk] += is_forward ? 1 : -1;
    int& most = most_held_[chunk * stages_ + stage];
    most = std::max(most, held[chunk]);
    if (!is_forward || work[at + 1].first) continue;
    const bool is_steady =
        at > 0 && at + 2 < work.size() && work[at - 1] == work[at + 1] && work[at] == work[at + 2];
    if (!is_steady) peaks.insert(held);
  }
  peaks_.emplace_back(peaks.begin(), peaks.end());
}

inline Simulator::Finish Simulator::finish(const PartLoads& loads, double own, double peer, int sent,
                                           int received) const {
  Finish last{own};
  const auto wait_for = [&](bool after_peer, int part, bool with_latency) {
    const double time =
        (after_peer ? peer : own) + loads[part].transfer + (with_latency ? latencies_[part] : 0);
    if (time >= last.time) last = {time, after_peer, part, with_latency};
  };
  if (sent >= 0) wait_for(loads[sent].blocks && peer > own, sent, loads[sent].blocks);
  if (received >= 0) wait_for(!loads[received].blocks || peer > own, received, true);
  return last;
}

template <class Visit>
std::vector<double> Simulator::run(const PartLoads& loads, const Visit& visit) const {
  std::vector<double> clocks(stages_);
  for (const Event& event : events_) {
    const double first = clocks[event.stage];
    const double second = clocks[event.peer];
    visit(event, first, second);
    if (event.kind == Step::Kind::exchange) {
      clocks[event.stage] = finish(loads, first, second, event.part, event.peer_part).time;
      clocks[event.peer] = finish(loads, second, first, event.peer_part, event.part).time;
    } else {
      clocks[event.stage] = first + loads[event.part].*time_of(event.kind);
    }
  }
  return clocks;
}

double Simulator::step_time(const PartLoads& loads) const {
  if (!streams_) return std::ranges::max(run(loads, [](const Event&, double, double) {}));
  // Either a stage is never idle, or no micro-batch ever queues.
  double time = stream_round_trip(loads);
  for (int stage = 0; stage < stages_; ++stage) {
    time = std::max(time, micro_batches_ * stream_interval(stage, loads));
  }
  return time;
}

LoadSum Simulator::critical_path(const PartLoads& loads) const {
  if (streams_) return stream_critical_path(loads);
  std::vector<std::pair<double, double>> before;
  before.reserve(events_.size());
  const std::vector<double> clocks =
      run(loads, [&](const Event&, double first, double second) { before.emplace_back(first, second); });

  LoadSum path{PartLoads(loads.size())};
  auto stage = static_cast<int>(std::ranges::max_element(clocks) - clocks.begin());
  for (std::size_t at = events_.size(); at-- > 0;) {
    const Event& event = events_[at];
    if (event.stage != stage && event.peer != stage) continue;
    if (event.kind != Step::Kind::exchange) {
      path.weights[event.part].*time_of(event.kind) += 1;
      continue;
    }
    const auto [first, second] = before[at];
    const Finish last = event.stage == stage ? finish(loads, first, second, event.part, event.peer_part)
                                             : finish(loads, second, first, event.peer_part, event.part);
    if (last.part >= 0) path.weights[last.part].transfer += 1;
    if (last.with_latency) path.constant += latencies_[last.part];
    if (last.after_peer) stage = event.stage == stage ? event.peer : event.stage;
  }
  return path;
}

std::vector<TimedSpan> Simulator::spans(const PartLoads& loads) const {
  if (streams_) return stream_spans(loads);
  std::vector<TimedSpan> list;
  run(loads, [&](const Event& event, double start, double) {
    if (event.kind == Step::Kind::exchange) return;
    list.push_back(
        {event.kind, event.part, event.micro_batch, start, start + loads[event.part].*time_of(event.kind)});
  });
  return list;
}

double Simulator::stream_interval(int stage, const PartLoads& loads) const {
  double time = loads[stage].forward + loads[stage].transfer;
  // A result never waits for the first stage.
  if (stage + 1 < stages_ && loads[stage].blocks) time += latencies_[stage];
  if (stage > 0 && loads[stage - 1].blocks) time += loads[stage - 1].transfer + latencies_[stage - 1];
  return time;
}

double Simulator::stream_round_trip(const PartLoads& loads) const {
  double time = 0;
  for (int stage = 0; stage < stages_; ++stage) {
    time += loads[stage].forward + loads[stage].transfer + latencies_[stage];
  }
  return time;
}

LoadSum Simulator::stream_critical_path(const PartLoads& loads) const {
  int slowest = 0;
  for (int stage = 1; stage < stages_; ++stage) {
    if (stream_interval(stage, loads) > stream_interval(slowest, loads)) slowest = stage;
  }
  LoadSum path{PartLoads(loads.size())};
  const double count = micro_batches_;
  if (stream_round_trip(loads) > count * stream_interval(slowest, loads)) {
    std::ranges::fill(path.weights, PartLoad{.forward = 1, .transfer = 1});
    for (const double latency : latencies_) path.constant += latency;
    return path;
  }
  path.weights[slowest] = {.forward = count, .transfer = count};
  if (slowest + 1 < stages_ && loads[slowest].blocks) path.constant += count * latencies_[slowest];
  if (slowest > 0 && loads[slowest - 1].blocks) {
    path.weights[slowest - 1].transfer = count;
    path.constant += count * latencies_[slowest - 1];
  }
  return path;
}

std::vector<TimedSpan> Simulator::stream_spans(const PartLoads& loads) const {
  const double lap = step_time(loads);
  std::vector<TimedSpan> list;
  for (int micro_batch = 0; lap > 0 && micro_batch < micro_batches_; ++micro_batch) {
    double time = lap * micro_batch / micro_batches_;
    for (int stage = 0; stage < stages_; ++stage) {
      const double start = std::fmod(time, lap);
      const double end = start + loads[stage].forward;
      list.push_back({Step::Kind::forward, stage, micro_batch, start, std::min(end, lap)});
      if (end > lap * (1 + planning_tolerance)) {
        list.push_back({Step::Kind::forward, stage, micro_batch, 0, end - lap});
      }
      time += loads[stage].forward + loads[stage].transfer + latencies_[stage];
    }
  }
  return list;
}

double Simulator::memory_holding(int stage, const Held& held, const PartLoads& loads) const {
  double memory = 0;
  for (int chunk = 0; chunk < chunks_; ++chunk) {
    const PartLoad& load = loads[chunk * stages_ + stage];
    memory += load.parameters + held[chunk] * load.activations;
  }
  return memory;
}

double Simulator::peak_memory(int stage, const PartLoads& loads) const {
  double peak = 0;
  for (const Held& held : peaks_[stage]) peak = std::max(peak, memory_holding(stage, held, loads));
  return peak;
}

LoadSum Simulator::memory_at_peak(int stage, const PartLoads& loads) const {
  const auto peak = std::ranges::max_element(
      peaks_[stage], {}, [&](const Held& held) { return memory_holding(stage, held, loads); });
  LoadSum sum{PartLoads(loads.size())};
  for (int chunk = 0; chunk < chunks_; ++chunk) {
    sum.weights[chunk * stages_ + stage] = {.parameters = 1,
                                            .activations = static_cast<double>((*peak)[chunk])};
  }
  return sum;
}

}  // namespace collectives::detail
