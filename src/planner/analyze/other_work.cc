#include "planner/analyze/other_work.h"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace collectives::detail {
namespace {

void keep_outermost_spans(std::deque<NamedSpan>& spans) {
  std::ranges::sort(
      spans, {}, [](const NamedSpan& span) { return std::tuple(span.thread, span.start, -span.duration); });
  std::size_t kept = 0;
  for (const NamedSpan& span : spans) {
    if (kept == 0 || spans[kept - 1].thread != span.thread || span.middle() >= spans[kept - 1].end()) {
      spans[kept++] = span;
    }
  }
  spans.resize(kept);
}

/// Finds the place of what runs among the body layers' calls.
class WorkPlacer {
 public:
  WorkPlacer(const LayerCalls& calls, const std::vector<BodyCall>& body, const StepWindows& steps,
             const ForwardPasses& passes, StepWork& work)
      : steps_(steps), passes_(passes), work_(work) {
    for (const auto& [call, follows] : body) {
      if (layers_.empty() || !follows || passes.are_apart(*layers_.back().span, calls[call])) {
        work.remainders.push_back({steps.step_of(calls[call])});
      }
      layers_.push_back({&calls[call], call, work.remainders.size() - 1});
    }
  }

  /// If the span runs between two layers of a pass, gives its time to the first and returns true.
  bool place_between(std::size_t index, const CallTime& time) {
    const auto [previous, next] = neighbours_of(work_.spans[index]);
    if (previous == nullptr || next == nullptr || previous->pass != next->pass) return false;
    work_.calls[previous->call].add(time);
    work_.places[index] = previous->call;
    return true;
  }

  /// Gives the time to the start or the end of a pass, if the span is part of the model.
  void place_at_end(std::size_t index, const CallTime& time) {
    const NamedSpan& span = work_.spans[index];
    const auto [previous, next] = neighbours_of(span);
    const std::int64_t model = passes_.model_call_of(span);
    const auto is_in_model_of = [&](const Layer* layer) {
      return layer != nullptr && model >= 0 && passes_.model_call_of(*layer->span) == model;
    };
    if (time.backward < 0 && !is_in_model_of(previous) && !is_in_model_of(next)) return;
    const bool leads = next != nullptr && (previous == nullptr || passes_.are_apart(*previous->span, span) ||
                                           (is_in_model_of(next) && !is_in_model_of(previous)));
    if (leads) {
      work_.remainders[next->pass].before.add(time);
      work_.places[index] = work_.place_of_remainder(next->pass, true);
    } else if (previous != nullptr) {
      work_.remainders[previous->pass].after.add(time);
      work_.places[index] = work_.place_of_remainder(previous->pass, false);
    }
  }

 private:
  struct Layer {
    const NamedSpan* span;
    std::size_t call;
    std::size_t pass;
  };

  /// The body calls before and after it, where they are of its thread and step.
  std::pair<const Layer*, const Layer*> neighbours_of(const NamedSpan& span) const {
    const auto after = std::ranges::upper_bound(layers_, span.start, {},
                                                [](const Layer& layer) { return layer.span->start; });
    const auto if_near = [&](const Layer& layer) {
      return layer.span->thread == span.thread && steps_.step_of(*layer.span) == steps_.step_of(span)
                 ? &layer
                 : nullptr;
    };
    return {after == layers_.begin() ? nullptr : if_near(*std::prev(after)),
            after == layers_.end() ? nullptr : if_near(*after)};
  }

  const StepWindows& steps_;
  const ForwardPasses& passes_;
  StepWork& work_;
  std::vector<Layer> layers_;
};

}  // namespace

void CallTime::add(const CallTime& other) {
  forward += other.forward;
  if (other.backward >= 0) backward = std::max(backward, 0.0) + other.backward;
}

std::deque<NamedSpan> StepWorkMeter::list_busy() const {
  std::deque<NamedSpan> busy(calls_.begin(), calls_.end());
  if (dialect_ != TraceDialect::spans) return busy;
  for (const GradientNode& node : trace_.gradient_nodes) {
    if (is_of_process(node.thread))
      busy.push_back({node.start, node.end - node.start, no_label, node.thread});
  }
  keep_outermost_spans(busy);
  return busy;
}

std::deque<NamedSpan> StepWorkMeter::list_outside(std::deque<NamedSpan>& busy) const {
  // Operators with scope paths run side by side, and none holds another.
  const bool nests = dialect_ != TraceDialect::scope_paths;
  const CallIndex index(busy);
  std::deque<NamedSpan> outside;
  for (const NamedSpan& span : trace_.other_work) {
    if (!is_of_process(span.thread)) continue;
    if (nests && (index.at(span.thread, span.middle()) >= 0 ||
                  !index.within(span.thread, span.start, span.end()).empty())) {
      continue;
    }
    outside.push_back(span);
  }
  if (nests) keep_outermost_spans(outside);
  return outside;
}

double StepWorkMeter::total_of(const std::deque<NamedSpan>& busy,
                               const std::deque<NamedSpan>& outside) const {
  double total = 0;
  if (device_ == nullptr) {
    for (const auto* spans : {&busy, &outside}) {
      for (const NamedSpan& span : *spans) total += steps_.step_of(span) >= 0 ? time_of(span) : 0;
    }
    return total;
  }
  // A kernel may be launched outside any operator.
  for (std::size_t index = 0; index < trace_.threads.size(); ++index) {
    const auto thread = static_cast<ThreadId>(index);
    if (!is_of_process(thread)) continue;
    if (steps_.measured.empty()) total += device_->launched(thread, -max_trace_time, max_trace_time);
    for (const auto& [start, end] : steps_.measured) total += device_->launched(thread, start, end);
  }
  return total;
}

StepWork StepWorkMeter::measure(const std::vector<BodyCall>& body, const ForwardPasses& passes,
                                const BackwardTimes& backward) const {
  std::deque<NamedSpan> busy = list_busy();
  StepWork work{{}, std::vector<bool>(calls_.size()), {}, 0, list_outside(busy)};
  std::deque<NamedSpan>& spans = work.spans;
  work.total = total_of(busy, spans);
  busy = {};
  spans.insert(spans.begin(), calls_.begin(), calls_.end());
  work.places.resize(spans.size(), StepWork::nowhere);
  std::iota(work.places.begin(), work.places.begin() + std::ssize(calls_), 0);
  const std::vector<double> gradients =
      dialect_ == TraceDialect::spans ? backward.of_calls(spans, device_) : std::vector<double>();
  const auto time_at = [&](std::size_t index) {
    return CallTime{time_of(spans[index]), gradients.empty() ? -1 : gradients[index]};
  };
  for (std::size_t call = 0; call < calls_.size(); ++call) work.calls.push_back(time_at(call));
  // A graph compiler moves single operators, so their order says nothing.
  if (dialect_ == TraceDialect::scope_paths) return work;

  WorkPlacer placer(calls_, body, steps_, passes, work);
  for (std::size_t index = 0; index < spans.size(); ++index) {
    const NamedSpan& span = spans[index];
    if (index >= calls_.size()) {
      if (span.label == no_label && !placer.place_between(index, time_at(index)))
        placer.place_at_end(index, time_at(index));
      continue;
    }
    const Label& label = trace_.names.labels[span.label];
    if (span.pass == LayerPass::forward && label.kind != pipeline::LayerKind::body && label.wanted < 0) {
      work.is_between[index] = placer.place_between(index, time_at(index));
    }
  }
  return work;
}

}  // namespace collectives::detail
