// Where each of a rank's tokens goes in one dispatch, and what comes to it.
//
// A choice is one of a token's top_k experts. Rows go to a *near* rank by being written into its memory,
// which may be this rank's own. They go to a *far* one in an all-to-all, once for each token however many
// experts want it.
#pragma once

#include <collectives/experts.h>

#include <cstdint>
#include <vector>

namespace collectives::detail {

/// What a rank tells the others: how many choices it has for each expert, and then how many tokens for each
/// rank.
using Tally = std::span<std::uint32_t>;

inline std::size_t tally_size(const ExpertLayout& layout, int ranks) {
  return static_cast<std::size_t>(ranks) * static_cast<std::size_t>(layout.experts_per_rank + 1);
}

void count_choices(const ExpertLayout& layout, int ranks, std::span<const int> experts, Tally tally);

struct Route {
  /// Rows that lie together.
  struct Run {
    std::size_t first;
    std::size_t count;
  };

  /// It reuses the memory of the last route. `is_near` has an entry for each rank, as has `tallies`.
  void plan(const ExpertLayout& layout, int rank, std::span<const int> experts,
            std::span<const Tally> tallies, std::span<const char> is_near);
  /// Turns `uses_received` into rows of the inbox.
  void locate_uses();

  /// By choice: the rank that owns its expert, or -1. Its row among that rank's if that is near, and
  /// otherwise among the results that come back.
  std::vector<int> owners;
  std::vector<int> places;

  /// By rank: how many rows its experts get.
  std::vector<std::size_t> rows;
  /// By expert of this rank.
  std::vector<std::size_t> counts;
  /// This rank's rows that came from other near ranks.
  std::vector<Run> near_runs;

  // The all-to-alls with far ranks. The counts are by rank, and are zero for a near one.

  std::vector<std::size_t> tokens_to, tokens_from, choices_to, choices_from;
  /// The tokens that are sent, rank after rank.
  std::vector<int> tokens_sent;
  /// For each choice that is sent, ordered by expert: which of the tokens for that rank it is.
  std::vector<int> uses_sent;
  std::vector<int> uses_received;
  /// For each of `uses_received`: its row among this rank's.
  std::vector<int> rows_served;
};

}  // namespace collectives::detail
