#include "experts/route.h"

#include <algorithm>
#include <numeric>

namespace collectives::detail {

void count_choices(const ExpertLayout& layout, int ranks, std::span<const int> experts, Tally tally) {
  std::ranges::fill(tally, 0);
  const Tally tokens = tally.last(static_cast<std::size_t>(ranks));
  std::vector<std::size_t> last_token(tokens.size(), SIZE_MAX);
  for (std::size_t choice = 0; choice < experts.size(); ++choice) {
    if (experts[choice] < 0) continue;
    ++tally[experts[choice]];
    const int owner = experts[choice] / layout.experts_per_rank;
    const std::size_t token = choice / layout.top_k;
    if (std::exchange(last_token[owner], token) != token) ++tokens[owner];
  }
}

void Route::plan(const ExpertLayout& layout, int rank, std::span<const int> experts,
                 std::span<const Tally> tallies, std::span<const char> is_near) {
  const int ranks = static_cast<int>(tallies.size());
  const int all_experts = ranks * layout.experts_per_rank;
  for (auto* by_rank : {&rows, &tokens_to, &tokens_from, &choices_to, &choices_from})
    by_rank->assign(ranks, 0);
  counts.assign(layout.experts_per_rank, 0);
  near_runs.clear();

  // By expert: the place of this rank's next choice of it.
  std::vector<int> next_place(all_experts);
  std::vector<std::vector<Run>> far_runs(ranks);
  int far_choices = 0;
  for (int expert = 0; expert < all_experts; ++expert) {
    const int owner = expert / layout.experts_per_rank;
    for (int sender = 0; sender < ranks; ++sender) {
      const Run run{rows[owner], tallies[sender][expert]};
      rows[owner] += run.count;
      if (sender == rank && is_near[owner] != 0) next_place[expert] = static_cast<int>(run.first);
      if (sender == rank && is_near[owner] == 0) {
        next_place[expert] = std::exchange(far_choices, far_choices + static_cast<int>(run.count));
        choices_to[owner] += run.count;
      }
      if (owner != rank || run.count == 0) continue;
      counts[expert % layout.experts_per_rank] += run.count;
      if (is_near[sender] == 0) {
        far_runs[sender].push_back(run);
        choices_from[sender] += run.count;
      } else if (sender != rank) {
        near_runs.push_back(run);
      }
    }
  }

  rows_served.clear();
  for (int other = 0; other < ranks; ++other) {
    if (is_near[other] != 0) continue;
    tokens_to[other] = tallies[rank][all_experts + other];
    tokens_from[other] = tallies[other][all_experts + rank];
    for (const auto [first, count] : far_runs[other]) {
      for (std::size_t row = first; row < first + count; ++row) rows_served.push_back(static_cast<int>(row));
    }
  }
  uses_received.resize(rows_served.size());

  std::vector<std::size_t> first_sent(ranks + 1);
  std::partial_sum(tokens_to.begin(), tokens_to.end(), first_sent.begin() + 1);
  std::vector<int> sent(ranks);
  tokens_sent.resize(first_sent.back());
  uses_sent.resize(far_choices);
  owners.assign(experts.size(), -1);
  places.assign(experts.size(), -1);
  for (std::size_t choice = 0; choice < experts.size(); ++choice) {
    if (experts[choice] < 0) continue;
    const int owner = owners[choice] = experts[choice] / layout.experts_per_rank;
    const int place = places[choice] = next_place[experts[choice]]++;
    if (is_near[owner] != 0) continue;
    const auto token = static_cast<int>(choice / layout.top_k);
    int* const for_owner = tokens_sent.data() + first_sent[owner];
    if (sent[owner] == 0 || for_owner[sent[owner] - 1] != token) for_owner[sent[owner]++] = token;
    uses_sent[place] = sent[owner] - 1;
  }
}

void Route::locate_uses() {
  auto use = uses_received.begin();
  int first_token = 0;
  for (std::size_t sender = 0; sender < choices_from.size(); ++sender) {
    for (std::size_t left = choices_from[sender]; left > 0; --left) *use++ += first_token;
    first_token += static_cast<int>(tokens_from[sender]);
  }
}

}  // namespace collectives::detail
