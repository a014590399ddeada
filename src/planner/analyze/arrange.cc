#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "planner/analyze/choice.h"

namespace collectives::detail {
namespace {

/// Writers round a start and a length apart, and to a quarter of a microsecond if they use doubles since
/// 1970.
constexpr Nanos rounding_slack = 300;

void count_forward_span(Label& label, const NamedSpan& span) {
  ++label.calls;
  label.time += static_cast<double>(span.duration);
  label.first = std::min(label.first, span.start);
  label.last = std::max(label.last, span.start);
}

void sort_spans(Trace& trace, bool by_thread) {
  const auto key = [&](const NamedSpan& span) {
    const TraceThread& thread = trace.threads[span.thread];
    return std::tuple(thread.process, by_thread ? span.thread : 0, span.start, -span.duration, thread.number,
                      span.label);
  };
  std::ranges::sort(trace.spans, [&](const NamedSpan& a, const NamedSpan& b) { return key(a) < key(b); });
}

void keep_processes(Trace& trace, bool TraceProcess::* flag) {
  const auto has_flag = [&](const NamedSpan& span) {
    return trace.processes[trace.process_of(span.thread)].*flag;
  };
  if (std::ranges::any_of(trace.spans, has_flag)) std::erase_if(trace.spans, std::not_fn(has_flag));
}

void total_scopes(Trace& trace) {
  std::vector<Label>& labels = trace.names.labels;
  for (const NamedSpan& span : trace.spans) {
    if (span.pass == LayerPass::forward) count_forward_span(labels[span.label], span);
  }
  // A scope comes after the one that holds it.
  for (auto label = labels.rbegin(); label != labels.rend(); ++label) {
    if (!label->is_scope || label->parent == no_label) continue;
    Label& parent = labels[label->parent];
    parent.calls += label->calls;
    parent.time += label->time;
    parent.first = std::min(parent.first, label->first);
    parent.last = std::max(parent.last, label->last);
  }
}

/// Gives the spans of a "Scope Layer" process the pass of the span on thread 0 that holds them wholly.
void assign_scope_passes(Trace& trace) {
  std::optional<NamedSpan> root;
  LayerPass pass = LayerPass::outside;
  for (NamedSpan& span : trace.spans) {
    const std::string_view text = trace.names.labels[span.label].text;
    const LayerPass opened = trace.threads[span.thread].number != 0 ? LayerPass::outside
                             : text == "Default"                    ? LayerPass::forward
                             : text == "Gradients"                  ? LayerPass::backward
                             : text == "recompute_Default"          ? LayerPass::recompute
                                                                    : LayerPass::outside;
    const bool is_inside = root && trace.process_of(root->thread) == trace.process_of(span.thread) &&
                           span.end() <= root->end() + rounding_slack;
    span.pass = is_inside && opened == LayerPass::outside ? pass : LayerPass::outside;
    if (opened == LayerPass::outside || is_inside) continue;
    root = span;
    pass = opened;
  }
}

/// A layer that the autograd engine calls is being recomputed.
void assign_autograd_passes(Trace& trace) {
  std::ranges::sort(trace.gradient_nodes, [](const GradientNode& a, const GradientNode& b) {
    return std::tie(a.thread, a.start, b.end) < std::tie(b.thread, b.start, a.end);
  });
  std::optional<ThreadId> thread;
  auto node = trace.gradient_nodes.begin();
  for (NamedSpan& span : trace.spans) {
    if (std::exchange(thread, span.thread) != span.thread) {
      node = std::ranges::lower_bound(trace.gradient_nodes, span.thread, {}, &GradientNode::thread);
    }
    const auto is_ours = [&] { return node != trace.gradient_nodes.end() && node->thread == span.thread; };
    while (is_ours() && node->end <= span.start) ++node;
    span.pass = trace.names.labels[span.label].pass;
    if (span.pass == LayerPass::forward && is_ours() && node->start <= span.start &&
        span.end() <= node->end + rounding_slack) {
      span.pass = LayerPass::recompute;
    }
  }
}

/// Finds what each span lies in. Inside an annotation of the backward pass, a module's event is its forward
/// method run again, and any other span is that layer's backward.
void nest_spans(Trace& trace, bool by_thread) {
  struct Open {
    const NamedSpan* span;
    LayerPass region;
    std::size_t number;
  };
  std::vector<Open> open;
  std::vector<std::size_t> last_holder(trace.names.labels.size());
  for (std::size_t number = 0; NamedSpan & span : trace.spans) {
    const auto holds = [&](const NamedSpan& outer) {
      return (by_thread ? outer.thread == span.thread
                        : trace.process_of(outer.thread) == trace.process_of(span.thread)) &&
             span.middle() < outer.end();
    };
    while (!open.empty() && !holds(*open.back().span)) open.pop_back();
    Label& label = trace.names.labels[span.label];
    const LayerPass region = open.empty() ? LayerPass::forward : open.back().region;
    if (by_thread && span.pass == LayerPass::forward && region != LayerPass::forward) {
      span.pass = label.is_module ? LayerPass::recompute : region;
    }
    if (span.pass == LayerPass::forward) {
      // Only a label that was seen before can be a parent, so parents form no cycle.
      if (label.calls == 0 && !open.empty() && trace.names.labels[open.back().span->label].calls > 0) {
        label.parent = open.back().span->label;
      }
      const std::size_t holder = open.empty() ? 0 : open.back().number;
      span.starts_run = std::exchange(last_holder[span.label], holder) != holder;
      count_forward_span(label, span);
    }
    const LayerPass own = trace.names.family_of(label).region;
    open.push_back({&span, own != LayerPass::forward ? own : region, ++number});
  }
}

}  // namespace

TraceDialect arrange_spans(Trace& trace) {
  if (std::ranges::any_of(trace.spans, [&](const NamedSpan& span) {
        return trace.processes[trace.process_of(span.thread)].is_scope_layer &&
               trace.names.labels[span.label].text != "Scope Layer";
      })) {
    keep_processes(trace, &TraceProcess::is_scope_layer);
    sort_spans(trace, false);
    assign_scope_passes(trace);
    nest_spans(trace, false);
    return TraceDialect::scope_layer;
  }
  if (!trace.scoped_operators.empty()) {
    trace.spans = std::exchange(trace.scoped_operators, {});
    // Other processes show the same operators again.
    keep_processes(trace, &TraceProcess::is_ascend_hardware);
    sort_spans(trace, false);
    total_scopes(trace);
    return TraceDialect::scope_paths;
  }
  sort_spans(trace, true);
  assign_autograd_passes(trace);
  nest_spans(trace, true);
  return TraceDialect::spans;
}

}  // namespace collectives::detail
