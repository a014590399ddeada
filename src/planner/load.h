// What the simulator and the searches have in common. A part is one chunk of one stage: chunk c of stage s is
// part c * stages + s of the model.
#pragma once

#include <collectives/planner.h>

#include <array>
#include <limits>
#include <vector>

namespace collectives::detail {

inline constexpr double unbounded = std::numeric_limits<double>::infinity();
/// Figures that differ by less than this share are equal, but for the order in which they were added up.
inline constexpr double planning_tolerance = 1e-9;

/// The most memory that counts as within the stage's limit.
inline double tolerant_limit(const pipeline::StageHardware& stage) {
  return stage.memory_limit.value_or(unbounded) * (1 + 2 * planning_tolerance);
}

/// What a part asks of its stage for one micro-batch.
struct PartLoad {
  double forward = 0;
  double backward = 0;
  /// What Schedule::zero_bubble puts off, and `backward` therefore leaves out.
  double backward_weights = 0;
  /// The time that its outputs, or their gradients, take on the link, without its latency.
  double transfer = 0;
  double parameters = 0;
  double activations = 0;
  /// Whether those messages are so large that the sender waits for the receiver.
  bool blocks = false;
};

inline constexpr std::array load_fields = {&PartLoad::forward,          &PartLoad::backward,
                                           &PartLoad::backward_weights, &PartLoad::transfer,
                                           &PartLoad::parameters,       &PartLoad::activations};

/// The field that says how long a computation takes.
constexpr double PartLoad::* time_of(pipeline::Step::Kind kind) {
  using Kind = pipeline::Step::Kind;
  return kind == Kind::forward    ? &PartLoad::forward
         : kind == Kind::backward ? &PartLoad::backward
                                  : &PartLoad::backward_weights;
}

using PartLoads = std::vector<PartLoad>;

/// A weighted sum of the parts' loads: the length of one chain of steps, or a stage's memory at one moment. A
/// step time or a peak is the greatest of such sums, so each of them bounds it from below for every split.
struct LoadSum {
  PartLoads weights;
  double constant = 0;

  double term(int part, const PartLoad& load) const {
    const PartLoad& weight = weights[part];
    return weight.forward * load.forward + weight.backward * load.backward +
           weight.backward_weights * load.backward_weights + weight.transfer * load.transfer +
           weight.parameters * load.parameters + weight.activations * load.activations;
  }

  /// Becomes `own` times itself plus `share` times `other`.
  void blend(double own, const LoadSum& other, double share) {
    constant = own * constant + share * other.constant;
    for (std::size_t part = 0; part < weights.size(); ++part) {
      for (const auto field : load_fields) {
        weights[part].*field = own * weights[part].*field + share * other.weights[part].*field;
      }
    }
  }
};

}  // namespace collectives::detail
