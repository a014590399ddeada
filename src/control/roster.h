#pragma once

#include <algorithm>
#include <vector>

namespace collectives::detail {

/// Some of a team's ranks, numbered from 0.
struct Roster {
  Roster(std::vector<int> members, int own_team_rank)
      : team_ranks(std::move(members)),
        rank(static_cast<int>(std::ranges::find(team_ranks, own_team_rank) - team_ranks.begin())),
        size(static_cast<int>(team_ranks.size())) {}

  std::vector<int> team_ranks;
  int rank;
  int size;
};

}  // namespace collectives::detail
