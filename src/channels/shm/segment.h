#pragma once

#include "base/wait.h"
#include "channels/shm/shared_regions.h"
#include "control/roster.h"
#include "control/watch.h"

namespace collectives::detail {

/// The memory that a team's ranks on one host share. Its size depends only on how many they are, and
/// pages that are never used cost nothing. Ranks here are the roster's.
class Segment {
 public:
  /// The part of a ring in front of its data.
  static constexpr std::size_t ring_header_bytes = 1152;

  /// The roster's first rank makes the memory and hands it to the others.
  Segment(Roster roster, Watch& watch);
  /// Another rank's view of `other`, at the same address. Only so can ThreadSanitizer see that ranks which
  /// are threads of one process share it. `other` must outlive the view.
  Segment(Roster roster, const Segment& other) noexcept;

  const Roster& roster() const noexcept { return roster_; }

  SharedRegions& regions() noexcept { return regions_; }
  const SharedRegions& regions() const noexcept { return regions_; }

  /// Wakes ranks that sleep in a collective.
  Doorbell& round_doorbell() const noexcept { return *reinterpret_cast<Doorbell*>(doorbells_); }
  /// Wakes a rank that sleeps on its transfers.
  Doorbell& doorbell(int rank) const noexcept;
  Doorbell& own_doorbell() const noexcept { return doorbell(roster_.rank); }
  /// The buffer that `rank` writes in a round of a collective. Each rank has two, which it uses in turn. A
  /// pair of ranks also trade theirs every two rounds, so that each writes to the one that it read, whose
  /// lines are already in its cache: on an EPYC that made 4 KiB to 1 MiB 1.2 to 1.5 times as fast.
  std::byte* slot(int rank, std::uint64_t round) const noexcept {
    const std::size_t traded = roster_.size == 2 ? round & 2 : 0;
    return slots_ + ((2 * static_cast<std::size_t>(rank) + (round & 1)) ^ traded) * slot_bytes_;
  }
  std::byte* ring(int from, int to) const noexcept;

 private:
  Roster roster_;
  std::size_t slot_bytes_;
  std::size_t ring_bytes_;
  Mapping mapping_;
  std::byte* doorbells_;
  std::byte* slots_;
  std::byte* rings_;
  SharedRegions regions_;
};

}  // namespace collectives::detail
