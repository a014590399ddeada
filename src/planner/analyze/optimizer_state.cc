#include "planner/analyze/optimizer_state.h"

#include <fmt/core.h>

#include <array>

#include "base/text.h"

namespace collectives::detail {
namespace {

struct KnownOptimizer {
  std::string_view name;
  /// Tensors of a parameter's size.
  int states;
  /// Adds one more.
  OptimizerOption option = OptimizerOption::none;
};

constexpr auto known_optimizers = std::to_array<KnownOptimizer>({
    {"SGD", 0, OptimizerOption::momentum},
    {"Adam", 2, OptimizerOption::amsgrad},
    {"AdamW", 2, OptimizerOption::amsgrad},
    {"Adadelta", 2},
    {"Adagrad", 1},
    {"Adamax", 2},
    {"NAdam", 2},
    {"RAdam", 2},
});

/// The "Adam" of "Optimizer.step#Adam.step".
std::string_view optimizer_class(std::string_view annotation) {
  annotation.remove_prefix(optimizer_step_prefix.size());
  return annotation.substr(0, annotation.find('.'));
}

}  // namespace

OptimizerState::OptimizerState(const Trace& trace, std::uint16_t process) : trace_(trace) {
  for (const OptimizerStep& step : trace.memory.optimizer_steps) {
    if (trace.process_of(step.thread) != process) continue;
    Nanos& first = optimizers_[step.label].first_step;
    first = std::min(first, step.start);
  }
}

bool OptimizerState::claim(const Allocation& block) {
  const OptimizerStep* const step = running_at(trace_.memory.optimizer_steps, block.thread, block.start);
  if (step == nullptr || block.end != max_trace_time) return false;
  Optimizer& optimizer = optimizers_[step->label];
  optimizer.allocates_in_first_step |= step->start == optimizer.first_step;
  bytes_ += block.bytes;
  return true;
}

void OptimizerState::notice(const OptionSign& sign) {
  if (const OptimizerStep* const step = running_at(trace_.memory.optimizer_steps, sign.thread, sign.time))
    optimizers_[step->label].options.insert(sign.option);
}

std::optional<double> OptimizerState::multiple_of(double gradients, std::vector<std::string>& notes) const {
  if (optimizers_.empty()) {
    notes.emplace_back(
        "memory_parameter is left out for the layers that train, because the trace has no optimizer's step. "
        "Record optimizer.step() too.");
    return std::nullopt;
  }
  double multiple = bytes_ / gradients;
  bool is_measured = true;
  for (const auto& [label, optimizer] : optimizers_) {
    const std::string_view name = optimizer_class(trace_.names.labels[label].text);
    const auto known = std::ranges::find(known_optimizers, name, &KnownOptimizer::name);
    is_measured = is_measured && optimizer.allocates_in_first_step;
    if (known != known_optimizers.end()) {
      multiple = std::max<double>(multiple, known->states + optimizer.options.count(known->option));
    } else if (!optimizer.allocates_in_first_step) {
      notes.push_back(
          fmt::format("memory_parameter is left out for the layers that train, because the optimizer {} "
                      "allocates no state in the trace. Record from its first step.",
                      quote(name)));
      return std::nullopt;
    }
  }
  notes.push_back(
      fmt::format("memory_parameter holds weights, gradients, and optimizer state of {:.3g} times "
                  "the gradients{}.",
                  multiple,
                  is_measured ? ", which the trace shows being allocated"
                              : ", which is assumed from the optimizer's class. Record from its "
                                "first step to measure any state that it has"));
  return multiple;
}

}  // namespace collectives::detail
