// Whether some members of a team may decide for all. Any two sets that may, at any two times, share a member.
//
// They must be a majority of the voters. Exactly half is enough for the half that wins the tie. A member that
// has left, or is certainly dead, has no vote, with one exception: it might have gone on with the others
// before it died. So each member of a quorum first disowns those outside it, and a dead rank keeps its vote
// against a set that it has wholly disowned. Of two disjoint sets, each thus counts all of the other, and
// they cannot both have a majority.
#pragma once

#include <set>
#include <span>
#include <vector>

#include "control/team.h"

namespace collectives::detail {

struct Count {
  bool is_quorum = false;
  /// If it is none, the voters that are not present. Ranks here are the team's.
  std::vector<int> absent{};
};

/// `present` is ascending. A tie goes to the first half to reach the job's first store under that `question`,
/// if the `store_breaks_ties`, and otherwise to the half with the first voter. It may wait for a few seconds.
Count count_votes(Team& team, std::span<const int> present, std::uint64_t question, bool store_breaks_ties);

/// Keeps this rank's will for one team. What it has disowned stays so when it is destroyed.
class Voter {
 public:
  explicit Voter(Team& team) : team_(team) {}

  /// Every member of a quorum must have called this before the quorum counts as one.
  void join_quorum(std::span<const int> present);
  /// The `deciders` have all accepted what was decided. They are disowned no longer, since any set with one
  /// of them can only decide the same.
  void note_decision(std::vector<int> deciders);

 private:
  Team& team_;
  std::set<int> disowned_;
};

}  // namespace collectives::detail
