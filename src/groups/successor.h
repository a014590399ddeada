// Who is in the group that follows another. The leader of a ballot works this out, and tells the others.
#pragma once

#include <set>

#include "bootstrap/application.h"
#include "control/overlay.h"
#include "groups/world.h"

namespace collectives::detail {

/// A member of the old group that has answered the roll.
struct Survivor {
  int rank = 0;
  std::uint64_t completed_calls = 0;
  std::uint64_t completed_device_calls = 0;
  /// Only if there is to be a new control plane.
  Identity identity{};
};

std::vector<int> ranks_of(const std::vector<Survivor>& survivors);

/// A newcomer that waits, and the survivor that has found it.
struct Newcomer {
  int finder = 0;
  std::string packed{};
  Application application{};
};

/// Only those that the members' present errors blame. An earlier one may have been mended long ago.
std::set<Overlay::RankPair> blamed_links(Team& team);
/// A link that is broken for two ranks is broken for their hosts. The host with the most such links goes
/// first, then the one with fewer survivors, then the later one. Inside a host the higher rank goes.
void leave_out_broken_links(const Team& team, const std::set<Overlay::RankPair>& broken_links,
                            std::vector<Survivor>& survivors);

/// Drops duplicates, and puts first those that have not failed to join before, and of these the longest
/// waiting.
void put_in_order(std::vector<Newcomer>& waiting);

/// The report for a group of the survivors alone.
ShrinkReport report_on(const Team& team, const std::vector<Survivor>& survivors);

/// Every survivor keeps its rank. The newcomers fill the gaps, each where it asks to be or else on the host
/// of the rank that it follows, and the rest come last.
Invitation plan_world(Group& old, const std::vector<Survivor>& survivors, std::vector<Newcomer> newcomers);

}  // namespace collectives::detail
