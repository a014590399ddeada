#pragma once

#include <map>
#include <vector>

#include "control/team.h"

namespace collectives::detail {

/// How a team's ranks lie on hosts, which are numbered in the order of their first ranks.
struct Hosts {
  explicit Hosts(const Team& team) {
    std::map<int, int> numbers;
    for (int rank = 0; rank < team.size(); ++rank) {
      const auto [entry, is_new] = numbers.try_emplace(team.member(rank).host, count());
      if (is_new) ranks.emplace_back();
      of.push_back(entry->second);
      index_of.push_back(static_cast<int>(ranks[entry->second].size()));
      ranks[entry->second].push_back(rank);
    }
    for (const std::vector<int>& of_host : ranks)
      starts.push_back(starts.back() + static_cast<int>(of_host.size()));
  }

  int count() const noexcept { return static_cast<int>(ranks.size()); }

  std::vector<std::vector<int>> ranks;  ///< By host.
  std::vector<int> of;                  ///< By rank: its host.
  std::vector<int> index_of;            ///< By rank: its place in its host's list.
  std::vector<int> starts{0};           ///< By host, and one more: how many ranks the hosts before it have.
};

}  // namespace collectives::detail
