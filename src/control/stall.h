// Finds the ranks at fault when a wait passes its deadline.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "control/failure.h"
#include "control/status.h"

namespace collectives::detail {

/// What a survey learnt of one rank.
struct Sighting {
  enum class State { answered, silent, gone };

  State state = State::silent;
  /// A silent rank's comes from its host's page or from its last heartbeat.
  RankStatus status{};
  /// See ControlPlane::last_error_of().
  std::optional<Failure> last_error{};
  /// The ranks that its packets do not seem to reach.
  std::vector<int> unreachable{};
};

struct Stall {
  int plane_rank = 0;
  std::uint64_t team = 0;
  std::span<const int> team_ranks{};
  Signature call{};
  Wait wait = Wait::in_collective;
  Milliseconds timeout{};
  /// The plane ranks that the backend was waiting for. In a collective they may just be relays.
  std::vector<int> awaited{};
};

/// Whether every rank of a collective has made the call, and is running or has finished it.
bool all_have_come(const Stall& stall, std::span<const Sighting> sightings);

/// Whether a rank at the end of the chain is in the collective in which it is waited for, or in the one
/// before, and is not waiting there. It has then only just got going.
bool is_dissolving(const Stall& stall, std::span<const Sighting> sightings);

/// The links that explain a stall in which no rank is late or stopped. The lower rank of each comes first.
std::vector<std::pair<int, int>> find_broken_links(const Stall& stall, std::span<const Sighting> sightings);

/// Follows who waits for whom, across groups, to the ranks that wait for nobody or to a cycle.
/// `sightings` and `members` are indexed by plane rank.
Failure explain_stall(const Stall& stall, std::span<const Sighting> sightings,
                      std::span<const Member> members);

}  // namespace collectives::detail
