// Which spans of another framework's trace are layers.
#pragma once

#include <string>
#include <vector>

#include "planner/analyze/trace.h"

namespace collectives::detail {

enum class TraceDialect {
  /// Nested spans on host threads, as PyTorch's profiler writes them.
  spans,
  /// A process whose thread N holds the scopes at depth N.
  scope_layer,
  /// Operators that carry the path of their scopes.
  scope_paths,
};

/// Leaves the dialect's candidates in `trace.spans`, sorted by process, thread and start (the scope dialects
/// ignore threads), each with its pass. Fills in the labels' parents and totals.
TraceDialect arrange_spans(Trace& trace);

struct LayerChoice {
  /// The body was found, not asked for, and whether its name says that it is a layer.
  std::vector<std::string> found_body;
  bool is_plausible = false;
  std::vector<std::string> found_head;
  std::vector<std::string> found_tail;
};

/// Sets Label::kind. `body` names families to take in place of a search.
LayerChoice choose_layers(LabelTable& names, const std::vector<std::string>& body);

}  // namespace collectives::detail
