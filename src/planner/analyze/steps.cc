#include "planner/analyze/steps.h"

#include <algorithm>
#include <tuple>

namespace collectives::detail {
namespace {

/// The process's own entries, or else those of `other`.
template <class Entry>
auto entries_for(const Trace& trace, const std::deque<Entry>& entries, std::uint16_t process,
                 std::uint16_t other) {
  const auto process_of = [&](const Entry& entry) { return trace.process_of(entry.thread); };
  auto own = std::ranges::equal_range(entries, process, {}, process_of);
  return own.empty() ? std::ranges::equal_range(entries, other, {}, process_of) : own;
}

/// The host's copies of an operator or a step come long before the device's, and so before its scopes.
template <class Entry>
std::uint16_t leading_process(const Trace& trace, const std::deque<Entry>& entries, Nanos Entry::* time) {
  if (entries.empty()) return 0;
  const auto first = std::ranges::min_element(entries, {}, [&](const Entry& entry) {
    return std::pair(!trace.processes[trace.process_of(entry.thread)].is_ascend_hardware, entry.*time);
  });
  return trace.process_of(first->thread);
}

/// The first MatMul marks a step each time it recurs.
StepWindows steps_between_marks(const Trace& trace, std::uint16_t process) {
  const auto operators = entries_for(trace, trace.marks, process, trace.process_with_marks);
  std::vector<Nanos> marks;
  for (const Moment& mark : operators) {
    if (mark.id == operators.front().id && (marks.empty() || marks.back() != mark.time))
      marks.push_back(mark.time);
  }
  if (marks.size() < 2) return {};
  StepWindows steps{{}, std::min<std::int64_t>(std::ssize(marks) - 2, 2), true};
  for (std::size_t mark = steps.warm_up; mark + 1 < marks.size(); ++mark) {
    steps.measured.push_back({marks[mark], marks[mark + 1]});
  }
  return steps;
}

/// The outermost step spans that hold a forward pass of the body.
StepWindows annotated_steps(const Trace& trace, std::uint16_t process, const LayerCalls& calls) {
  const auto spans = entries_for(trace, trace.steps, process, trace.process_with_steps);
  const bool has_profiler_steps = std::ranges::any_of(spans, &StepSpan::is_profiler_step);
  StepWindows all;
  for (const StepSpan& span : spans) {
    if (span.is_profiler_step != has_profiler_steps) continue;
    if (!all.measured.empty() && span.start < all.measured.back().end) {
      StepWindows::Window& last = all.measured.back();
      if (span.end <= last.end && last.end != max_trace_time) continue;
      last.end = span.start;
    }
    all.measured.push_back({span.start, span.end});
  }
  if (all.measured.empty()) return all;

  const auto is_body = [&](const NamedSpan& call) {
    return trace.names.labels[call.label].kind == pipeline::LayerKind::body;
  };
  const bool has_body = std::ranges::any_of(calls, is_body);
  StepWindows steps;
  std::int64_t last = -1;
  for (const NamedSpan& call : calls) {
    if (call.pass != LayerPass::forward || is_body(call) != has_body) continue;
    if (const std::int64_t step = all.step_of(call); step > last)
      steps.measured.push_back(all.measured[last = step]);
  }
  steps.warm_up = count_warm_up_steps(std::ssize(steps.measured));
  steps.measured.erase(steps.measured.begin(), steps.measured.begin() + steps.warm_up);
  return steps;
}

}  // namespace

std::int64_t StepWindows::step_of(const NamedSpan& call) const {
  if (measured.empty()) return 0;
  const Nanos time = are_marks ? std::max(call.start, call.end() - 1) : call.start;
  const auto after = std::ranges::upper_bound(measured, time, {}, &Window::start);
  if (after == measured.begin() || time >= std::prev(after)->end) return -1;
  return after - measured.begin() - 1;
}

void sort_steps(Trace& trace) {
  std::ranges::sort(trace.steps, {}, [&](const StepSpan& step) {
    return std::tuple(trace.process_of(step.thread), step.start, -step.end);
  });
  std::ranges::sort(trace.marks, {}, [&](const Moment& mark) {
    return std::tuple(trace.process_of(mark.thread), mark.time, mark.id);
  });
  trace.process_with_steps = leading_process(trace, trace.steps, &StepSpan::start);
  trace.process_with_marks = leading_process(trace, trace.marks, &Moment::time);
}

StepWindows find_steps(const Trace& trace, TraceDialect dialect, const LayerCalls& calls) {
  const std::uint16_t process = trace.process_of(calls.front().thread);
  if (dialect == TraceDialect::scope_layer && !trace.marks.empty())
    return steps_between_marks(trace, process);
  StepWindows steps = annotated_steps(trace, process, calls);
  return steps.measured.empty() ? steps_between_marks(trace, process) : steps;
}

}  // namespace collectives::detail
