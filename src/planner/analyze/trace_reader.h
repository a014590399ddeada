#pragma once

#include <optional>
#include <string>

#include "planner/analyze/event.h"
#include "planner/analyze/trace_input.h"

namespace collectives::detail {

struct TraceFile {
  /// Why the file is something else than a trace; empty if it is one.
  std::string not_a_trace;
  std::optional<std::int64_t> rank;
  /// Whether the file ends between two events, without its closing brackets.
  bool is_open_ended = false;
};

/// Gives `sink` every event, in the file's order. A broken file is invalid_argument, naming it and the
/// position. `batch_bytes` is what the parser gets at once; with 0 it gets one event at a time.
TraceFile read_trace(const std::string& path, EventSink& sink, const ReadProgress& progress = {},
                     std::size_t batch_bytes = std::size_t{64} << 10);

}  // namespace collectives::detail
