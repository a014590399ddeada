#include "algorithms/rank_tree.h"

namespace collectives::detail {

int RankRange::place_of(int rank) const noexcept {
  if (is_clique()) return rank - first;
  return 2 * half_with(rank).place_of(rank) + (second_half().contains(rank) ? 1 : 0);
}

int RankRange::rank_at(int place) const noexcept {
  if (is_clique()) return first + place;
  return (place % 2 == 0 ? first_half() : second_half()).rank_at(place / 2);
}

int RankRange::source_for(int rank) const noexcept {
  const RankRange other = half_without(rank);
  return other.rank_at(std::min(half_with(rank).place_of(rank), other.size - 1));
}

std::vector<TreeLevel> tree_levels(int rank, int size) {
  std::vector<TreeLevel> levels;
  for (RankRange range{0, size}; range.size > 1; range = range.half_with(rank)) {
    const RankRange own = range.half_with(rank);
    const RankRange other = range.half_without(rank);
    const bool is_second = own.first > other.first;
    const int place = 2 * own.place_of(rank) + (is_second ? 1 : 0);
    const int before = place > 0 ? other.rank_at((place - 1) / 2) : no_rank;
    const int after = place + 1 < range.size ? other.rank_at((place + 1) / 2) : no_rank;
    levels.push_back({.range = range,
                      .own = own,
                      .other = other,
                      .place = place,
                      .before = before,
                      .after = after,
                      .source = range.source_for(rank),
                      .reader = is_second ? before : after,
                      .second_reader = is_second && place + 2 == range.size ? after : no_rank});
  }
  std::ranges::reverse(levels);
  return levels;
}

}  // namespace collectives::detail
