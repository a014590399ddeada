// Which ranks have a control link from the start. All ranks of a host do. Between hosts the ranks stand in a
// circle, and each has a link to those 1, 2, 4, 16, 64, ... places away, in both directions.
#pragma once

#include <span>
#include <vector>

namespace collectives::detail {

/// In a larger world, two ranks may have no link.
inline constexpr int most_fully_linked_ranks = 5;

inline std::vector<int> link_distances(int size) {
  std::vector<int> distances;
  for (long distance = 1; distance < size; distance *= distance < 4 ? 2 : 4)
    distances.push_back(static_cast<int>(distance));
  return distances;
}

/// A rank's parent in a tree of those links, whose root is rank 0.
inline int parent_in_tree(int rank) {
  int distance = 1;
  while (rank / distance % 4 == 0) distance *= 4;
  return rank - distance;
}

/// The ranks of other hosts that have a lifeline with `rank` (overlay_lifelines.cc). The hosts stand in a
/// circle, and every rank has one to each host 1 or 2 places away. `hosts` gives each rank's, or a negative
/// number for a rank that is gone.
std::vector<int> lifeline_partners(std::span<const int> hosts, int rank);

}  // namespace collectives::detail
