#include "control/topology.h"

#include <algorithm>
#include <map>

namespace collectives::detail {

std::vector<int> lifeline_partners(std::span<const int> hosts, int rank) {
  std::map<int, std::vector<int>> by_host;
  for (int other = 0; other < std::ssize(hosts); ++other) {
    if (hosts[other] >= 0) by_host[hosts[other]].push_back(other);
  }
  const std::vector<int>& own = by_host.at(hosts[rank]);
  const auto own_position = static_cast<std::size_t>(std::ranges::find(own, rank) - own.begin());
  const auto own_place = std::distance(by_host.begin(), by_host.find(hosts[rank]));
  std::vector<int> partners;
  for (std::ptrdiff_t place = 0; const auto& [host, ranks] : by_host) {
    const auto distance = std::abs(place++ - own_place);
    if (distance == 0 || std::min(distance, std::ssize(by_host) - distance) > 2) continue;
    for (std::size_t position = 0; position < ranks.size(); ++position) {
      if (position == own_position % ranks.size() || own_position == position % own.size())
        partners.push_back(ranks[position]);
    }
  }
  return partners;
}

}  // namespace collectives::detail
