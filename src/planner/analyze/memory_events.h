// What PyTorch's profiler says about memory: allocations, the sizes of operators' weights, and optimizers.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "planner/analyze/event.h"
#include "planner/analyze/labels.h"

namespace collectives::detail {

/// A device's type and number.
using MemoryDevice = std::uint16_t;
inline constexpr MemoryDevice host_memory = 0;

/// An allocation, or a release if `bytes` is negative.
struct MemoryEvent {
  Nanos time = 0;
  std::int64_t address = 0;
  std::int64_t bytes = 0;
  /// Its place in the file, which orders events of one time.
  std::uint32_t order = 0;
  ThreadId thread = 0;
  MemoryDevice device = host_memory;
};

/// The trace has no shapes, or an element type that we do not know.
inline constexpr std::int64_t unknown_bytes = -1;

/// A call of an operator that takes weights, such as aten::linear.
struct WeightUse {
  Nanos start = 0;
  Nanos end = 0;
  std::int64_t bytes = unknown_bytes;
  ThreadId thread = 0;
};

/// Of the weights that the operator takes. Empty if it is not one that takes weights.
std::optional<std::int64_t> read_weight_bytes(const TraceEvent& event);

inline constexpr std::string_view optimizer_step_prefix = "Optimizer.step#";

struct OptimizerStep {
  Nanos start = 0;
  Nanos end = 0;
  LabelId label = no_label;
  ThreadId thread = 0;
};

/// An option that adds to an optimizer's state, and shows in the operators that its step runs.
enum class OptimizerOption : std::uint8_t { none, momentum, amsgrad };
OptimizerOption option_shown_by(std::string_view operator_name);

struct OptionSign {
  Nanos time = 0;
  ThreadId thread = 0;
  OptimizerOption option = OptimizerOption::none;
};

struct MemoryRecords {
  /// What an accelerator held before its earliest event. The host's total leaves out what the profiler did
  /// not see allocated.
  struct Baseline {
    Nanos time = 0;
    std::int64_t bytes = 0;
  };

  /// `event` is a "[memory]" event.
  void add(const TraceEvent& event, ThreadId thread, std::uint16_t process);

  std::deque<MemoryEvent> events;
  /// Events that lack a time, a size, an address or a device.
  std::int64_t unreadable = 0;
  /// By process and device.
  std::map<std::pair<std::uint16_t, MemoryDevice>, Baseline> baselines;
  std::deque<WeightUse> weight_uses;
  std::deque<OptimizerStep> optimizer_steps;
  std::deque<OptionSign> option_signs;
};

}  // namespace collectives::detail
