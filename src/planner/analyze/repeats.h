// Several files of one rank. They are averaged, which is right only if they show the same work.
#pragma once

#include <string>
#include <vector>

#include "planner/analyze/rank_costs.h"

namespace collectives::detail {

/// Throws invalid_argument if two files of one rank disagree, and otherwise notes that they are averaged.
/// `ranks` are sorted by their number. `has_stages` says that they hold different layers under the same
/// numbers.
void check_repeated_ranks(const std::vector<RankCosts>& ranks, bool has_stages,
                          std::vector<std::string>& notes);

}  // namespace collectives::detail
