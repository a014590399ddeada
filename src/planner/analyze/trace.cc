#include "planner/analyze/trace.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/text.h"

namespace collectives::detail {
namespace {

constexpr std::size_t max_trace_threads = 65'535;

/// What an event is to us.
struct EventRole {
  enum Kind : std::uint8_t { nothing, span, scoped, step, profiler_step, device_work, gradient_node };

  Kind kind = nothing;
  LayerPass pass = LayerPass::forward;
  /// Whether the event is one of PyTorch's operators, whatever else it is, and one that takes weights.
  bool computes = false;
  bool has_weights = false;
  /// A label, a correlation id or a sequence number.
  std::int64_t id = -1;
  std::int64_t weight_bytes = 0;

  bool is_ignored() const { return kind == nothing && !computes; }
};

/// A "B" or "E" event. A trace of nothing else must fit in memory too.
struct SpanEdge {
  static constexpr std::uint32_t closes = 0xFFFF'FFFF;
  static constexpr std::uint32_t opens_nothing = 0xFFFF'FFFE;
  static constexpr std::uint32_t first_role = 0x0100'0000;

  Nanos time = 0;
  /// 0 without a name.
  std::uint32_t name_hash = 0;
  /// One of the above, a label, or first_role plus an index into the list of other roles.
  std::uint32_t what = 0;
};

Nanos read_event_time(std::string_view field, std::string_view text) {
  if (const auto time = parse_microseconds(text)) return *time;
  if (text.empty()) throw BadEvent(fmt::format("this event has no \"{}\"", field));
  throw BadEvent(fmt::format("this event's \"{}\" is {}, but must be a number of microseconds below 4e15",
                             field, quote(text.substr(0, 40))));
}

/// "step", "Iteration 3" or "train_step#12".
bool is_step_name(std::string_view name) {
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789 _#:-") + 1);
  if (stem.size() > 13 || !(stem.ends_with("tep") || stem.ends_with("teration") || stem.ends_with("ter")))
    return false;
  const std::string lower = to_lower_case(stem);
  return lower == "step" || lower == "iteration" || lower == "iter" || lower == "train_step" ||
         lower == "training_step";
}

/// "MatMul-op74".
bool is_operator_name(std::string_view name) {
  return name.substr(0, name.find_last_not_of("0123456789") + 1).ends_with("-op");
}

class TraceCollector final : public EventSink {
 public:
  TraceCollector(Trace& trace, std::size_t span_budget) : trace_(trace), span_budget_(span_budget) {}

  void add(const TraceEvent& event) override {
    const char phase = event.ph.size() == 1 ? event.ph[0] : '?';
    const std::string_view name = event.name.substr(0, max_name_bytes);
    if (phase == 'M') {
      if (name == "process_name") name_process(event, event.label);
      return name_process(event, name);
    }
    if (phase == 'E') return add_edge(event, SpanEdge::closes);
    if (phase == 'i' || phase == 'I') {
      if (name == "[memory]") {
        const ThreadId thread = thread_of(event);
        return trace_.memory.add(event, thread, trace_.process_of(thread));
      }
      add_mark(event, name);
      if (is_step_name(name))
        add_unclosed({EventRole::step}, thread_of(event), read_event_time("ts", event.ts));
    }
    if (phase != 'X' && phase != 'B') return;
    if (phase == 'X' && !event.stage.empty() && RecordedSpans::is_ours(event)) {
      return trace_.recorded.add(event, trace_.process_of(thread_of(event)),
                                 read_event_time("dur", event.dur));
    }

    const EventRole role = classify(event, name);
    if (phase == 'B') return add_edge(event, pack(role));
    if (role.is_ignored()) return;
    const Nanos start = read_event_time("ts", event.ts);
    const Nanos duration = event.dur.empty() ? -1 : read_event_time("dur", event.dur);
    const ThreadId thread = thread_of(event);
    duration < 0 ? add_unclosed(role, thread, start) : add_closed(role, thread, start, duration);
  }

  void finish() {
    for (auto& [thread, edges] : edges_) pair_edges(thread, edges);
  }

 private:
  ThreadId thread_of(const TraceEvent& event) {
    if (!trace_.threads.empty() && event.tid == last_tid_ && event.pid == last_pid_) return last_thread_;
    last_pid_ = event.pid.substr(0, 256);
    last_tid_ = event.tid.substr(0, 256);
    const auto [process, is_new_process] = process_ids_.try_emplace(last_pid_, process_ids_.size());
    if (is_new_process) trace_.processes.emplace_back();
    const auto [thread, is_new] = thread_ids_.try_emplace({process->second, last_tid_}, thread_ids_.size());
    if (is_new) trace_.threads.push_back({process->second, parse_integer(last_tid_).value_or(-1)});
    if (trace_.threads.size() > max_trace_threads) {
      throw BadEvent(fmt::format("the trace has more than {} threads", max_trace_threads));
    }
    return last_thread_ = thread->second;
  }

  void name_process(const TraceEvent& event, std::string_view name) {
    const bool is_scope_layer = name == "Scope Layer";
    if (!is_scope_layer && name != "Ascend Hardware") return;
    const ThreadId thread = thread_of(event);
    TraceProcess& process = trace_.processes[trace_.process_of(thread)];
    (is_scope_layer ? process.is_scope_layer : process.is_ascend_hardware) = true;
  }

  void add_moment(std::deque<Moment>& list, const TraceEvent& event, std::int64_t id) {
    list.push_back({read_event_time("ts", event.ts), id, thread_of(event)});
  }

  void add_mark(const TraceEvent& event, std::string_view name) {
    if (name.find("MatMul-op") == name.npos) return;
    add_moment(trace_.marks, event, static_cast<std::int64_t>(std::hash<std::string_view>()(name)));
  }

  static EventRole span_role(LabelId label) {
    return label == no_label ? EventRole{} : EventRole{.kind = EventRole::span, .id = label};
  }

  EventRole span_if_wanted(std::string_view name) {
    return trace_.names.may_be_wanted(name) ? span_role(trace_.names.add(name)) : EventRole{};
  }

  /// Also keeps what needs only the event's start. The capitalised categories are those of PyTorch 1.
  EventRole classify(const TraceEvent& event, std::string_view name) {
    const std::string_view category = event.cat;
    if (category == "python_function") {
      return name.starts_with(module_prefix) ? span_role(trace_.names.add(name)) : span_if_wanted(name);
    }
    if (category == "gpu_user_annotation" || category == "collective" || category == "Trace") return {};
    if (name.starts_with("ProfilerStep#")) return {EventRole::profiler_step};
    const bool is_work = category == "kernel" || category == "gpu_memcpy" || category == "gpu_memset" ||
                         category == "Kernel" || category == "Memcpy" || category == "Memset";
    if (is_work || category.ends_with("_runtime") || category.ends_with("_driver") || category == "Runtime") {
      const auto correlation = parse_integer(event.correlation);
      if (correlation && is_work) return {.kind = EventRole::device_work, .id = *correlation};
      if (correlation) add_moment(trace_.launches, event, *correlation);
      return {};
    }
    if (category == "cpu_op" || category == "Operator" || !event.sequence.empty()) {
      const std::int64_t sequence = parse_integer(event.sequence).value_or(-1);
      if (name.starts_with("autograd::engine::evaluate_function") ||
          (sequence >= 0 && name.find("Backward") != name.npos)) {
        return {.kind = EventRole::gradient_node, .id = sequence};
      }
      if (sequence >= 0) add_moment(trace_.operators, event, sequence);
      // Old profilers file annotations under operators too.
      const bool is_annotation = category == "user_annotation" || name.find("::") == name.npos;
      // A checkpoint would hide which module calls the layer inside it.
      EventRole role = is_annotation && name != "CheckpointFunction" ? classify_by_name(event, name)
                                                                     : span_if_wanted(name);
      const bool communicates = name.find("c10d") != name.npos;
      role.computes = (sequence >= 0 || !is_annotation) && !communicates && !event.ts.empty();
      if (role.computes) notice_memory_use(event, role);
      return role;
    }
    return classify_by_name(event, name);
  }

  void notice_memory_use(const TraceEvent& event, EventRole& role) {
    if (const auto bytes = read_weight_bytes(event)) {
      role.has_weights = true;
      role.weight_bytes = *bytes;
    } else if (const OptimizerOption option = option_shown_by(event.name); option != OptimizerOption::none) {
      trace_.memory.option_signs.push_back({read_event_time("ts", event.ts), thread_of(event), option});
    }
  }

  EventRole classify_by_name(const TraceEvent& event, std::string_view name) {
    name_process(event, name);
    add_mark(event, name);
    const std::string_view path = event.fullname.empty() ? name : event.fullname.substr(0, max_name_bytes);
    if (const EventRole role = classify_path(path); role.kind != EventRole::nothing) return role;
    if (is_operator_name(name)) return span_if_wanted(name);
    if (is_step_name(name)) return {EventRole::step};
    // The legacy autograd profiler repeats every span there.
    if (event.pid == "CUDA functions") return {};
    if (parse_integer(event.layer) && split_name(name).index < 0) {
      return span_role(trace_.names.add(fmt::format("{}_{}", name, event.layer)));
    }
    return span_role(trace_.names.add(name));
  }

  /// "Default/net/0-Block/Add-op3", perhaps behind "Gradients/", "recompute_" or "Kernel::KernelLaunch::".
  EventRole classify_path(std::string_view path) {
    const std::size_t root = path.find("Default/");
    if (root == path.npos) return {};
    const std::string_view before = path.substr(0, root);
    const LayerPass pass = before.find("Gradients/") != before.npos ? LayerPass::backward
                           : before.ends_with("recompute_")         ? LayerPass::recompute
                                                                    : LayerPass::forward;
    if (pass == LayerPass::forward && !before.empty() && !before.ends_with("::")) return {};
    return {.kind = EventRole::scoped,
            .pass = pass,
            .id = trace_.names.add_scope(path.substr(root, path.rfind('/') - root))};
  }

  void add_closed(const EventRole& role, ThreadId thread, Nanos start, Nanos duration) {
    const NamedSpan span{start, duration, static_cast<LabelId>(role.id), thread, role.pass};
    if (role.computes) trace_.other_work.push_back({start, duration, no_label, thread});
    if (role.has_weights) trace_.memory.weight_uses.push_back({start, span.end(), role.weight_bytes, thread});
    switch (role.kind) {
      case EventRole::nothing:
        break;
      case EventRole::span:
        if (trace_.names.labels[span.label].text.starts_with(optimizer_step_prefix))
          trace_.memory.optimizer_steps.push_back({start, span.end(), span.label, thread});
        trace_.spans.push_back(span);
        if (trace_.spans.size() >= span_budget_) shed_spans();
        break;
      case EventRole::scoped:
        trace_.scoped_operators.push_back(span);
        break;
      case EventRole::step:
      case EventRole::profiler_step:
        // A step without a length is a mark.
        trace_.steps.push_back({start, duration == 0 ? max_trace_time : span.end(), thread,
                                role.kind == EventRole::profiler_step});
        break;
      case EventRole::device_work:
        trace_.device_work.push_back({role.id, start, duration, thread});
        break;
      case EventRole::gradient_node:
        trace_.gradient_nodes.push_back({start, span.end(), role.id, thread});
        break;
    }
  }

  /// A step or a pass lasts to the end. Anything else has no time to give, and would swallow what follows.
  void add_unclosed(const EventRole& role, ThreadId thread, Nanos start) {
    if (role.kind == EventRole::nothing) return;
    const std::string_view text = role.kind == EventRole::span ? trace_.names.labels[role.id].text : "";
    if (role.kind == EventRole::step || role.kind == EventRole::profiler_step || text == "Default" ||
        text == "Gradients") {
      add_closed(role, thread, start, max_trace_time - start);
    } else {
      ++trace_.unclosed_spans;
    }
  }

  std::uint32_t pack(const EventRole& role) {
    if (role.is_ignored()) return SpanEdge::opens_nothing;
    if (role.kind == EventRole::span && !role.computes && role.id < SpanEdge::first_role) return role.id;
    roles_.push_back(role);
    return SpanEdge::first_role + roles_.size() - 1;
  }

  EventRole unpack(std::uint32_t what) const {
    if (what == SpanEdge::opens_nothing) return {};
    return what < SpanEdge::first_role ? span_role(what) : roles_[what - SpanEdge::first_role];
  }

  void add_edge(const TraceEvent& event, std::uint32_t what) {
    const auto hash = static_cast<std::uint32_t>(std::hash<std::string_view>()(event.name)) | 1;
    edges_[thread_of(event)].push_back(
        {read_event_time("ts", event.ts), event.name.empty() ? 0 : hash, what});
  }

  /// An "E" closes the latest open span of its name, or else the latest of all.
  void pair_edges(ThreadId thread, std::deque<SpanEdge>& edges) {
    // Only in a sorted file does the order of equal times mean something. Elsewhere, ends come first.
    if (!std::ranges::is_sorted(edges, {}, &SpanEdge::time)) {
      std::ranges::sort(edges, [](const SpanEdge& a, const SpanEdge& b) {
        return a.time != b.time ? a.time < b.time : a.what > b.what;
      });
    }
    // Bounds both the search by name and what spans that never close can hold.
    constexpr std::size_t most_open = 1024;
    std::deque<SpanEdge> open;
    std::vector<std::uint32_t> early_ends;
    for (Nanos now = 0; !edges.empty(); edges.pop_front()) {
      const SpanEdge edge = edges.front();
      if (std::exchange(now, edge.time) != edge.time) early_ends.clear();
      if (edge.what != SpanEdge::closes) {
        if (std::erase(early_ends, edge.name_hash) == 0) open.push_back(edge);
        if (open.size() <= most_open) continue;
        add_unclosed(unpack(open.front().what), thread, open.front().time);
        open.pop_front();
        continue;
      }
      auto begin = std::ranges::find(open.rbegin(), open.rend(), edge.name_hash, &SpanEdge::name_hash);
      if (begin == open.rend() && edge.name_hash != 0 && begins_now(edges)) {
        early_ends.push_back(edge.name_hash);
        continue;
      }
      if (begin == open.rend()) begin = open.rbegin();
      if (open.empty()) continue;
      add_closed(unpack(begin->what), thread, begin->time, edge.time - begin->time);
      open.erase(std::next(begin).base());
    }
    for (const SpanEdge& edge : open) add_unclosed(unpack(edge.what), thread, edge.time);
  }

  /// Whether the first edge ends a span without a length, whose beginning was sorted behind it.
  static bool begins_now(const std::deque<SpanEdge>& edges) {
    constexpr std::size_t farthest = 64;
    for (std::size_t next = 1; next < std::min(edges.size(), farthest); ++next) {
      if (edges[next].time != edges[0].time) break;
      if (edges[next].name_hash == edges[0].name_hash && edges[next].what != SpanEdge::closes) return true;
    }
    return false;
  }

  /// Layers are long, so the families with the shortest spans go, until half of the room is free.
  void shed_spans() {
    LabelTable& names = trace_.names;
    std::vector<std::size_t> counts(names.families.size());
    std::vector<double> times(names.families.size());
    std::vector<bool> is_needed(names.families.size());
    for (const NamedSpan& span : trace_.spans) {
      const Label& label = names.labels[span.label];
      const Family& family = names.family_of(label);
      ++counts[label.family];
      times[label.family] += static_cast<double>(span.duration);
      is_needed[label.family] = family.is_wanted || family.is_block || family.is_embedding ||
                                family.region != LayerPass::forward || label.text == "Default" ||
                                label.text == "Gradients";
    }
    std::vector<std::size_t> order(counts.size());
    std::iota(order.begin(), order.end(), 0);
    std::erase_if(order, [&](std::size_t family) { return counts[family] == 0 || is_needed[family]; });
    std::ranges::sort(order, {}, [&](std::size_t family) { return times[family] / counts[family]; });
    std::size_t left = trace_.spans.size();
    for (const std::size_t family : order) {
      if (left <= span_budget_ / 2) break;
      // A rare head or tail would free nothing.
      if (names.families[family].is_end && counts[family] * 100 < span_budget_) continue;
      names.families[family].is_dropped = names.overflowed = true;
      left -= counts[family];
    }
    std::erase_if(trace_.spans, [&](const NamedSpan& span) {
      const Label& label = names.labels[span.label];
      return names.family_of(label).is_dropped && label.wanted < 0;
    });
    span_budget_ = std::max(span_budget_, trace_.spans.size() * 5 / 4 + 1);
  }

  Trace& trace_;
  std::size_t span_budget_;
  std::map<std::string, std::uint16_t> process_ids_;
  std::map<std::pair<std::uint16_t, std::string>, ThreadId> thread_ids_;
  std::string last_pid_;
  std::string last_tid_;
  ThreadId last_thread_ = 0;
  std::map<ThreadId, std::deque<SpanEdge>> edges_;
  std::deque<EventRole> roles_;
};

}  // namespace

void load_trace(const std::string& path, Trace& trace, const ReadProgress& progress,
                std::size_t span_budget) {
  TraceCollector collector(trace, span_budget);
  trace.file = read_trace(path, collector, progress);
  collector.finish();
}

}  // namespace collectives::detail
