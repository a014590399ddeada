// The one tree that all of a group's algorithms follow, so that they share one set of peers.
//
// The ranks are halved again and again, and the first half takes the odd one. A range of at most
// most_direct_ranks is a clique, whose ranks all talk to each other. A larger range lines its ranks up by
// taking them from its two halves in turn, and a rank talks only to its neighbours in that line: to one if
// the halves are equal, and otherwise to both.
//
// Give each rank of a range an equal share of a message, in the order of the line. A rank's share then lies
// inside the share that it has in its half, and the rest of that belongs to its neighbours. So recursive
// halving works for any number of ranks, and no rank has to fold its whole message into another's.
#pragma once

#include <vector>

#include "algorithms/tuning.h"

namespace collectives::detail {

inline constexpr int no_rank = -1;

struct RankRange {
  int first = 0;
  int size = 0;

  int end() const noexcept { return first + size; }
  bool contains(int rank) const noexcept { return rank >= first && rank < end(); }
  bool is_clique() const noexcept { return size <= most_direct_ranks; }

  RankRange first_half() const noexcept { return {first, (size + 1) / 2}; }
  RankRange second_half() const noexcept { return {first_half().end(), size / 2}; }
  RankRange half_with(int rank) const noexcept {
    return first_half().contains(rank) ? first_half() : second_half();
  }
  RankRange half_without(int rank) const noexcept {
    return first_half().contains(rank) ? second_half() : first_half();
  }

  /// Where `rank` stands in this range's line. A clique's line is in rank order.
  int place_of(int rank) const noexcept;
  int rank_at(int place) const noexcept;
  /// The neighbour from which `rank` learns what the other half knows.
  int source_for(int rank) const noexcept;
};

/// A range that holds this rank, and this rank's part in joining its halves.
struct TreeLevel {
  RankRange range;
  RankRange own;
  RankRange other;
  /// In the line that takes the two halves in turn.
  int place;
  /// The ranks at place - 1 and place + 1, or no_rank. Both are of the other half.
  int before;
  int after;
  /// The halves pair off, and a rank reads from its source. A rank that is left over has no reader, and is
  /// the second reader of its source.
  int source;
  int reader;
  int second_reader;
};

/// From the smallest range that holds `rank` and another, up to all `size` ranks.
std::vector<TreeLevel> tree_levels(int rank, int size);

}  // namespace collectives::detail
