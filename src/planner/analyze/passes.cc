#include "planner/analyze/passes.h"

#include <algorithm>
#include <map>
#include <utility>

namespace collectives::detail {

using pipeline::LayerKind;

ForwardPasses::ForwardPasses(const Trace& trace, const CallIndex& models, const LayerCalls& calls,
                             const StepWindows& steps)
    : names_(trace.names), models_(models), calls_(calls), steps_(steps) {
  for (const GradientNode& node : trace.gradient_nodes) {
    if (trace.process_of(node.thread) == trace.process_of(calls.front().thread))
      backward_starts_.push_back(node.start);
  }
  for (const NamedSpan& call : calls) {
    if (call.pass != LayerPass::forward) backward_starts_.push_back(call.start);
  }
  std::ranges::sort(backward_starts_);
}

bool ForwardPasses::are_apart(const NamedSpan& earlier, const NamedSpan& later) const {
  const auto next = std::ranges::upper_bound(backward_starts_, earlier.start);
  return steps_.step_of(earlier) != steps_.step_of(later) ||
         (next != backward_starts_.end() && *next <= later.start);
}

std::vector<std::vector<std::size_t>> ForwardPasses::split() const {
  // The model call that held the pass's latest call of each kind.
  std::map<LayerKind, std::int64_t> seen;
  std::vector<std::vector<std::size_t>> passes;
  for (std::size_t call = 0; call < calls_.size(); ++call) {
    if (calls_[call].pass != LayerPass::forward) continue;
    const LayerKind kind = *label_of(call).kind;
    const std::int64_t model = model_call_of(calls_[call]);
    bool is_new = passes.empty() || are_apart(calls_[passes.back().back()], calls_[call]);
    if (kind != LayerKind::tail && seen.contains(LayerKind::body)) {
      // In a model with a head, what runs after a block and then goes on is no tail.
      const bool is_led = model >= 0 && seen.contains(LayerKind::head) && seen[LayerKind::head] == model;
      is_new = is_new || kind == LayerKind::head || seen[LayerKind::body] != model ||
               (seen.contains(LayerKind::tail) && !is_led);
    }
    if (is_new) {
      passes.emplace_back();
      seen.clear();
    }
    passes.back().push_back(call);
    seen[kind] = model;
  }
  return passes;
}

/// What tells layers from micro-batches is a head or tail that runs less often than the block.
bool ForwardPasses::shares_layers(const std::vector<std::size_t>& pass, bool knows_micro_batches) const {
  std::map<LabelId, std::int64_t> counts;
  std::int64_t repeats = 0;
  std::int64_t model = -1;
  bool has_one_caller = true;
  for (const std::size_t call : pass) {
    const std::int64_t count = ++counts[calls_[call].label];
    if (label_of(call).kind != LayerKind::body) continue;
    repeats = std::max(repeats, count);
    model = model_call_of(calls_[call]);
    if (count > 1 && calls_[call].starts_run) has_one_caller = false;
  }
  bool has_head = false;
  bool has_tail = false;
  bool model_has_end = false;
  for (const std::size_t call : pass) {
    if (label_of(call).kind == LayerKind::body) continue;
    const bool is_in_model = model >= 0 && model_call_of(calls_[call]) == model;
    model_has_end = model_has_end || is_in_model;
    if (counts[calls_[call].label] >= repeats) continue;
    if (is_in_model) return true;
    (label_of(call).kind == LayerKind::head ? has_head : has_tail) = true;
  }
  if (model_has_end) return false;
  return (has_head && has_tail) || (model >= 0 && has_one_caller && !knows_micro_batches);
}

std::vector<std::int32_t> ForwardPasses::number_shared_layers(bool knows_micro_batches) const {
  std::vector<std::int32_t> places(calls_.size());
  for (const std::vector<std::size_t>& pass : split()) {
    if (!shares_layers(pass, knows_micro_batches)) continue;
    std::map<LabelId, std::int32_t> counts;
    for (const std::size_t call : pass) {
      if (label_of(call).kind == LayerKind::body && label_of(call).index >= 0)
        places[call] = counts[calls_[call].label]++;
    }
  }
  // Recomputing and the backward pass go through the layers from the last to the first.
  std::map<LabelId, std::int32_t> last_places;
  std::map<std::pair<LabelId, LayerPass>, std::int64_t> done;
  for (std::size_t call = 0; call < calls_.size(); ++call) {
    std::int32_t& last = last_places[calls_[call].label];
    if (calls_[call].pass == LayerPass::forward) {
      last = places[call];
    } else {
      places[call] =
          last - static_cast<std::int32_t>(done[{calls_[call].label, calls_[call].pass}]++ % (last + 1));
    }
  }
  return places;
}

}  // namespace collectives::detail
