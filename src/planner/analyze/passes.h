// Where one micro-batch's pass through the layers ends and the next begins.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/analyze/steps.h"

namespace collectives::detail {

class ForwardPasses {
 public:
  /// `models` indexes the trace's outer modules. The arguments must outlive this.
  ForwardPasses(const Trace& trace, const CallIndex& models, const LayerCalls& calls,
                const StepWindows& steps);

  /// The call of an outer module that holds `span`, or -1.
  std::int64_t model_call_of(const NamedSpan& span) const { return models_.at(span.thread, span.middle()); }
  /// Whether a step or a backward pass begins between the starts of the two.
  bool are_apart(const NamedSpan& earlier, const NamedSpan& later) const;

  /// A numbered block that one pass calls several times is that many layers, which share their weights.
  /// Returns which of them each call is, from 0. With `knows_micro_batches`, calls that could be either
  /// micro-batches or layers are left as micro-batches.
  std::vector<std::int32_t> number_shared_layers(bool knows_micro_batches) const;

 private:
  const Label& label_of(std::size_t call) const { return names_.labels[calls_[call].label]; }
  /// The forward calls of each pass.
  std::vector<std::vector<std::size_t>> split() const;
  bool shares_layers(const std::vector<std::size_t>& pass, bool knows_micro_batches) const;

  const LabelTable& names_;
  const CallIndex& models_;
  LayerCalls calls_;
  const StepWindows& steps_;
  /// Sorted.
  std::vector<Nanos> backward_starts_;
};

}  // namespace collectives::detail
