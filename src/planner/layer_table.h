// Layer costs, spelled out for each instance, and what a run of them asks of a stage.
#pragma once

#include <collectives/planner.h>

#include "planner/load.h"

namespace collectives::detail {

/// What some layers cost together, as far as that depends on their recompute modes. The times are as in
/// PartLoad, at speed 1.
struct RecomputeTotal {
  double backward = 0;
  double backward_weights = 0;
  double activations = 0;

  double time() const { return backward + backward_weights; }

  friend RecomputeTotal operator+(const RecomputeTotal& a, const RecomputeTotal& b) {
    return {a.backward + b.backward, a.backward_weights + b.backward_weights, a.activations + b.activations};
  }
  friend bool operator==(const RecomputeTotal&, const RecomputeTotal&) = default;
};

struct ModeCost {
  pipeline::Recompute mode = pipeline::Recompute::none;
  RecomputeTotal total{};

  friend bool operator==(const ModeCost&, const ModeCost&) = default;
};

struct BodyLayer {
  /// Its index in LayerCosts::layers.
  std::size_t sort = 0;
  double output_bytes = 0;
  /// In the order of Recompute. Without a backward pass there is only `none`, which costs nothing.
  std::vector<ModeCost> modes{};
};

class LayerTable {
 public:
  /// Checks both. They must outlive it.
  LayerTable(const pipeline::LayerCosts& costs, const pipeline::PlanRequest& request);

  const std::vector<BodyLayer>& body() const { return body_; }
  int layers() const { return static_cast<int>(body_.size()); }
  int stages() const { return static_cast<int>(request_.stages.size()); }
  int parts() const { return stages() * request_.chunks; }
  /// A head or a tail may make up a part alone.
  int fewest_layers(int part) const;

  /// Of the body layers from `begin` up to `end`, and the head or tail if `part` has them.
  PartLoad load(int part, int begin, int end, RecomputeTotal total) const;
  /// Throws invalid_argument unless the plan fits these layers.
  PartLoads loads(const pipeline::Plan& plan) const;

 private:
  struct End {
    bool exists = false;
    double forward = 0;
    double parameters = 0;
    RecomputeTotal total;
    double output_bytes = 0;
  };

  void add(std::size_t sort);

  const pipeline::LayerCosts& costs_;
  const pipeline::PlanRequest& request_;
  End head_;
  End tail_;
  std::vector<BodyLayer> body_;
  /// Entry i is the sum over the body layers before layer i.
  std::vector<double> forward_before_ = {0};
  std::vector<double> parameters_before_ = {0};
};

/// The body layers in all.
long long count_body_layers(const pipeline::LayerCosts& costs);

/// Where each part's body layers end.
std::vector<int> part_ends(const std::vector<std::vector<int>>& layers);

/// The request that `plan` answers. Checks the plan, and that `stages` is empty or as long.
pipeline::PlanRequest request_of(const pipeline::Plan& plan,
                                 const std::vector<pipeline::StageHardware>& stages,
                                 pipeline::Objective objective);

}  // namespace collectives::detail
