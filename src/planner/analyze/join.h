#pragma once

#include <span>
#include <string>
#include <vector>

#include "planner/analyze/labels.h"
#include "planner/analyze/rank_costs.h"

namespace collectives::detail {

/// One model from its ranks: layers that several hold are averaged, and the others are put in order. Appends
/// what it assumed to `notes`. Throws invalid_argument if the ranks cannot be of one model.
pipeline::LayerCosts join_ranks(std::vector<RankCosts> ranks, std::span<const WantedName> wanted,
                                std::vector<std::string>& notes);

}  // namespace collectives::detail
