#include "planner/analyze/calls.h"

#include <algorithm>
#include <numeric>

namespace collectives::detail {
namespace {

using pipeline::LayerKind;

/// The scope dialects use threads for depths and streams.
void merge_threads(Trace& trace) {
  std::vector<ThreadId> thread_of(trace.processes.size());
  for (std::size_t thread = 0; thread < trace.threads.size(); ++thread) {
    thread_of[trace.threads[thread].process] = static_cast<ThreadId>(thread);
  }
  for (NamedSpan& span : trace.spans) span.thread = thread_of[trace.process_of(span.thread)];
}

/// Gives each operator to the outermost body layer around it, or else to the outermost head or tail.
void keep_scoped_calls(Trace& trace) {
  const std::vector<Label>& labels = trace.names.labels;
  std::vector<LabelId> layer_of(labels.size(), no_label);
  for (LabelId id = 0; id < labels.size(); ++id) {
    if (!labels[id].is_scope) continue;
    const LabelId outer = labels[id].parent == no_label ? no_label : layer_of[labels[id].parent];
    const bool wins = outer == no_label
                          ? labels[id].kind.has_value()
                          : labels[id].kind == LayerKind::body && labels[outer].kind != LayerKind::body;
    layer_of[id] = wins ? id : outer;
  }
  for (NamedSpan& span : trace.spans) {
    if (layer_of[span.label] == no_label) trace.other_work.push_back(span);
    span.label = layer_of[span.label];
  }
  std::erase_if(trace.spans, [](const NamedSpan& span) { return span.label == no_label; });
}

/// Drops a match inside another, and a head or tail around the body.
void keep_outermost_calls(Trace& trace) {
  const auto kind_of = [&](const NamedSpan& span) { return trace.names.labels[span.label].kind; };
  const auto holds = [](const NamedSpan& earlier, const NamedSpan& span) {
    return earlier.thread == span.thread && span.middle() < earlier.end();
  };
  const bool has_operators = !trace.other_work.empty();
  std::size_t kept = 0;
  for (const NamedSpan& span : trace.spans) {
    if (span.pass == LayerPass::outside) continue;
    const bool is_inside = kept > 0 && holds(trace.spans[kept - 1], span);
    if (!kind_of(span)) {
      if (is_inside) continue;
      if (!has_operators) trace.other_work.push_back(span);
      if (trace.names.labels[span.label].is_module &&
          (trace.outer_modules.empty() || !holds(trace.outer_modules.back(), span))) {
        trace.outer_modules.push_back(span);
      }
      continue;
    }
    if (is_inside) {
      if (kind_of(trace.spans[kept - 1]) == LayerKind::body || kind_of(span) != LayerKind::body) continue;
      --kept;
    }
    trace.spans[kept++] = span;
  }
  trace.spans.resize(kept);
}

}  // namespace

void keep_layer_calls(Trace& trace, TraceDialect dialect) {
  if (dialect != TraceDialect::spans) {
    trace.other_work.clear();
    merge_threads(trace);
  }
  dialect == TraceDialect::scope_paths ? keep_scoped_calls(trace) : keep_outermost_calls(trace);
  const auto in_time = [&](const NamedSpan& span) {
    return std::pair(trace.process_of(span.thread), span.start);
  };
  if (!std::ranges::is_sorted(trace.spans, {}, in_time)) std::ranges::sort(trace.spans, {}, in_time);
}

CallIndex::CallIndex(const LayerCalls& calls) : calls_(calls), order_(calls.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](std::uint32_t call) { return key(call); });
}

std::int64_t CallIndex::at(ThreadId thread, Nanos time) const {
  const auto after = std::ranges::upper_bound(order_, std::pair(thread, time), {},
                                              [&](std::uint32_t call) { return key(call); });
  if (after == order_.begin()) return -1;
  const NamedSpan& call = calls_[*std::prev(after)];
  return call.thread == thread && time < call.end() ? std::int64_t{*std::prev(after)} : -1;
}

std::span<const std::uint32_t> CallIndex::within(ThreadId thread, Nanos start, Nanos end) const {
  const auto bound = [&](Nanos time) {
    return std::ranges::lower_bound(order_, std::pair(thread, time), {},
                                    [&](std::uint32_t call) { return key(call); });
  };
  return {bound(start), bound(end)};
}

}  // namespace collectives::detail
