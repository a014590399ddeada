// What is kept of a trace. Events come in any order, so nothing can be summed before the file ends. The
// records are small instead, and lie in deques, which grow without a second copy.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "planner/analyze/labels.h"
#include "planner/analyze/memory_events.h"
#include "planner/analyze/recorded.h"
#include "planner/analyze/trace_reader.h"

namespace collectives::detail {

struct TraceThread {
  std::uint16_t process = 0;
  /// The thread's tid, if that is a number. In a "Scope Layer" process it is the depth of the scope.
  std::int64_t number = -1;
};

struct TraceProcess {
  bool is_scope_layer = false;
  bool is_ascend_hardware = false;
};

/// Something that may be a layer, or an operator inside a scope.
struct NamedSpan {
  Nanos start = 0;
  Nanos duration = 0;
  LabelId label = no_label;
  ThreadId thread = 0;
  LayerPass pass = LayerPass::forward;
  /// It lies in another span than the last one with its label did.
  bool starts_run = false;

  Nanos end() const { return start + duration; }
  /// Says what the span lies in, although writers round its two ends.
  Nanos middle() const { return start + duration / 2; }
};

struct StepSpan {
  Nanos start = 0;
  /// max_trace_time if it was not closed.
  Nanos end = 0;
  ThreadId thread = 0;
  bool is_profiler_step = false;
};

/// When something with an id happened.
struct Moment {
  Nanos time = 0;
  std::int64_t id = 0;
  ThreadId thread = 0;
};

struct DeviceWork {
  std::int64_t correlation = 0;
  Nanos start = 0;
  Nanos duration = 0;
  /// Its process is the device.
  ThreadId stream = 0;
};

/// PyTorch's autograd engine at work on the gradient of one operator.
struct GradientNode {
  Nanos start = 0;
  Nanos end = 0;
  /// That operator's sequence number, or -1.
  std::int64_t sequence = -1;
  ThreadId thread = 0;
};

struct Trace {
  explicit Trace(std::span<const WantedName> wanted) : names(wanted) {}

  std::uint16_t process_of(ThreadId thread) const { return threads[thread].process; }

  TraceFile file;
  LabelTable names;
  std::vector<TraceThread> threads;
  std::vector<TraceProcess> processes;
  std::deque<NamedSpan> spans;
  std::deque<NamedSpan> scoped_operators;
  /// What computes, and need not be part of a layer: PyTorch's operators, which have no label. Where there
  /// are none, keep_layer_calls() puts the spans here that are not layers.
  std::deque<NamedSpan> other_work;
  /// The outermost calls of modules that are not layers, such as the model. keep_layer_calls() finds them.
  std::deque<NamedSpan> outer_modules;
  std::deque<StepSpan> steps;
  /// Operators with "MatMul-op" in their name, by its hash.
  std::deque<Moment> marks;
  /// Whose steps and marks serve a process that has none. sort_steps() chooses them.
  std::uint16_t process_with_steps = 0;
  std::uint16_t process_with_marks = 0;
  /// Runtime and driver calls, by correlation id.
  std::deque<Moment> launches;
  std::deque<DeviceWork> device_work;
  /// Forward operators, by sequence number.
  std::deque<Moment> operators;
  std::deque<GradientNode> gradient_nodes;
  MemoryRecords memory;
  RecordedSpans recorded;
  std::int64_t unclosed_spans = 0;
};

/// Throws invalid_argument for a broken file. Past `span_budget` spans, the shortest kinds are dropped.
void load_trace(const std::string& path, Trace& trace, const ReadProgress& progress = {},
                std::size_t span_budget = 4'000'000);

}  // namespace collectives::detail
