// What one rank's trace says about the layers that it holds.
#pragma once

#include <collectives/analyze.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "planner/analyze/layer_memory.h"

namespace collectives::detail {

inline constexpr std::string_view modules_dialect = "PyTorch modules";

struct MeasuredLayer {
  std::string name;
  pipeline::LayerKind kind = pipeline::LayerKind::body;
  /// Orders it among the layers of its kind. For a body layer it also says which one it is.
  std::int64_t position = 0;
  /// In ms for one micro-batch.
  double forward = 0;
  std::optional<double> backward{};
  /// The part of `backward` that is in Layer::backward_weights().
  double backward_weights = 0;
  std::optional<double> output_bytes{};
  /// Whether the entry stands for the operators before or after this rank's body layers that are in no head
  /// or tail.
  bool is_remainder = false;
  std::optional<LayerMemory> memory{};
};

struct RankCosts {
  std::string dialect{};
  std::string path{};
  std::int64_t rank = 0;
  /// The file holds one rank, and says which.
  bool has_rank = false;
  /// Known in our own traces, where `position` is the index in the whole model.
  std::optional<std::int64_t> stage{};
  /// Our own trace shows that it is not the last stage.
  bool has_next_stage = false;
  /// Positions count this rank's layers, not the model's.
  bool counts_from_zero = false;
  pipeline::TraceClock clock = pipeline::TraceClock::host;
  std::vector<MeasuredLayer> layers{};

  std::int64_t steps = 0;
  std::int64_t warm_up_steps = 0;
  std::int64_t micro_batches = 0;
  std::int64_t samples = 0;
  std::int64_t outliers = 0;
  /// The sums of those two, in ns.
  double sample_time = 0;
  double outlier_time = 0;
  /// All the computing in the measured steps, and the part that went to some layer, in ns.
  double total_time = 0;
  double layer_time = 0;
  std::int64_t recomputed = 0;
  /// The peak of what is in no layer's memory, in bytes. It is set if the layers' memory is.
  std::optional<double> working_memory{};
  std::vector<std::string> notes{};

  /// The mean in ms of `times`, which are in ns and not empty, without the outliers. Counts both.
  double average(std::vector<double> times);
  /// The share of its time that went to outliers, if they are as common and costly as on a shared core.
  /// Otherwise 0.
  double stalled_share() const;
};

/// How many of so many steps are dropped.
constexpr std::int64_t count_warm_up_steps(std::int64_t steps) { return steps >= 5 ? 2 : steps >= 3 ? 1 : 0; }

/// Of `times`, which are in ns and not empty.
double mean_in_ms(const std::vector<double>& times);

/// Reorders `values`, which are not empty.
double median_of(std::vector<double>& values);

}  // namespace collectives::detail
