// How a plan lies over a list of layers.
#pragma once

#include <collectives/group.h>
#include <collectives/layer.h>

#include <array>
#include <vector>

namespace collectives::detail {

inline constexpr auto recompute_names =
    std::to_array<std::string_view>({"none", "selective", "communication", "both", "full"});
inline constexpr auto layer_kind_names = std::to_array<std::string_view>({"head", "body", "tail"});

struct PlacedLayer {
  int index = 0;
  pipeline::Recompute recompute = pipeline::Recompute::none;
};

/// The layers of each part of the model; chunk c of stage s is part c * stages + s. Throws invalid_argument
/// unless the plan has that many stages, runs each layer once and leaves no part empty.
std::vector<std::vector<PlacedLayer>> place_layers(const std::vector<pipeline::LayerSpec>& layers,
                                                   const pipeline::Plan& plan, int stages);

/// A collective. All ranks throw contract_violation if they differ, and the group stays usable.
void check_same_model(GroupCoordinator& group, const std::vector<pipeline::LayerSpec>& layers,
                      const pipeline::Plan& plan);

}  // namespace collectives::detail
