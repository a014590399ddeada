#include "control/quorum.h"

#include "base/hash.h"
#include "base/wire.h"

namespace collectives::detail {
namespace {

bool wins_at_store(Job& job, std::uint64_t question, const std::vector<int>& half,
                   const std::vector<int>& other) {
  std::vector<int> voters;
  std::ranges::merge(half, other, std::back_inserter(voters));
  const TimePoint deadline = deadline_after(std::chrono::seconds(1));
  try {
    const auto store = StoreClient::connect_once(job.home, job.secret(), deadline);
    const std::string key = fmt::format("tie/{:x}", hash_text(encode(voters), question));
    return store->instance() == job.facts.first_store &&
           store->set_if_absent(key, encode(half), deadline) == encode(half);
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Count count_votes(Team& team, std::span<const int> present, std::uint64_t question, bool store_breaks_ties) {
  ControlPlane& plane = *team.plane();
  std::vector<int> absent = team.others_than(present);
  const auto frees_its_vote = [&](const ControlPlane::Will& will) {
    return std::ranges::any_of(present, [&](int rank) {
      return !std::ranges::binary_search(will.disowned, team.plane_ranks()[rank]);
    });
  };
  const auto has_majority = [&] { return present.size() > absent.size(); };
  if (has_majority()) return {true};
  std::erase_if(absent, [&](int rank) {
    const auto will = plane.last_will_of(team.plane_ranks()[rank]);
    return will && frees_its_vote(*will);
  });
  if (has_majority()) return {true};

  // A will that is read after its rank has left is as good as its last.
  std::vector<int> have_left;
  std::ranges::copy_if(absent, std::back_inserter(have_left), [&](int rank) { return team.has_left(rank); });
  const auto wills = plane.collect_wills(team.plane_ranks(absent));
  std::erase_if(absent, [&](int rank) {
    const auto will = wills.find(team.plane_ranks()[rank]);
    return will != wills.end() && (will->second.is_last || std::ranges::binary_search(have_left, rank)) &&
           frees_its_vote(will->second);
  });
  if (has_majority()) return {true};
  const bool wins_tie = present.size() == absent.size() &&
                        (store_breaks_ties ? wins_at_store(*plane.world().job, question,
                                                           {present.begin(), present.end()}, absent)
                                           : present.front() < absent.front());
  return {wins_tie, std::move(absent)};
}

void Voter::join_quorum(std::span<const int> present) {
  std::vector<int> outsiders;
  for (const int rank : team_.others_than(present)) {
    // One that has gone already can be in no later quorum, and leaving it out keeps the lifelines quiet.
    if (!team_.has_certainly_gone(rank) && disowned_.insert(rank).second) outsiders.push_back(rank);
  }
  team_.plane()->disown(team_.plane_ranks(outsiders));
}

void Voter::note_decision(std::vector<int> deciders) {
  std::erase_if(deciders, [this](int rank) { return disowned_.erase(rank) == 0; });
  team_.plane()->reinstate(team_.plane_ranks(deciders));
}

}  // namespace collectives::detail
