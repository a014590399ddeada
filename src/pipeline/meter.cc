#include "pipeline/meter.h"

#include <algorithm>

namespace collectives::detail {
namespace {

/// Above any thread's id.
constexpr int first_gpu_track = 10'000'000;

StageMeter::Total time_between(const Cuda& cuda, const Event& start, const Event& end) {
  return std::chrono::round<StageMeter::Total>(
      std::chrono::duration<double>(cuda.seconds_between(start, end)));
}

}  // namespace

Stream StageMeter::stream_of(Track track) const {
  return track == Track::computing ? streams_.current() : streams_.lane(track == Track::next_lane);
}

bool StageMeter::is_captured(Track track) const {
  return track == Track::computing && streams_.cuda() != nullptr &&
         streams_.cuda()->is_capturing(streams_.current());
}

StageMeter::Interval* StageMeter::begin(Track track, Total* total) {
  const Cuda* cuda = streams_.cuda();
  if (cuda == nullptr || track == Track::host) return nullptr;
  // CUDA gives times as float milliseconds, which after an hour go in steps of 0.25.
  if (is_tracing_ && (!anchor_.event || Clock::now() > anchor_.time + std::chrono::seconds(4))) {
    if (!idle_stream_) idle_stream_ = cuda->make_stream();
    anchor_.event = cuda->make_event(true);
    cuda->record(anchor_.event, idle_stream_.get());
    cuda->synchronize(idle_stream_.get());
    anchor_.time = Clock::now();
  }
  const auto find_spare = [&] {
    return std::ranges::find(intervals_, Interval::State::spare, &Interval::state);
  };
  if (find_spare() == intervals_.end()) collect();
  if (find_spare() == intervals_.end())
    intervals_.push_back({cuda->make_event(true), cuda->make_event(true)});
  Interval& interval = *find_spare();
  interval.state = Interval::State::open;
  interval.track = track;
  interval.total = total;
  interval.anchor = anchor_;
  cuda->record(interval.start, stream_of(track));
  return &interval;
}

void StageMeter::end(Interval* interval, Total* total, TimePoint start, TimePoint finish, Span span) {
  if (is_tracing_) group_.trace_event({span.name, span.category, span.arguments, start, finish});
  if (interval != nullptr) {
    streams_.cuda()->record(interval->end, stream_of(interval->track));
    interval->span = std::move(span);
    interval->state = Interval::State::pending;
  } else if (total != nullptr) {
    *total += finish - start;
  }
}

void StageMeter::collect() {
  for (Interval& interval : intervals_) {
    if (interval.state != Interval::State::pending || !streams_.cuda()->has_happened(interval.end)) continue;
    interval.state = Interval::State::spare;
    const Total length = time_between(*streams_.cuda(), interval.start, interval.end);
    if (interval.total != nullptr) *interval.total += length;
    if (!is_tracing_) continue;
    const TimePoint start =
        interval.anchor.time + time_between(*streams_.cuda(), interval.anchor.event, interval.start);
    group_.trace_event({interval.span.name, "gpu_" + std::string(interval.span.category),
                        interval.span.arguments, start, start + length,
                        first_gpu_track + static_cast<int>(interval.track)});
  }
}

}  // namespace collectives::detail
