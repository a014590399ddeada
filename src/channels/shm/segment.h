#pragma once

#include <array>

#include "base/wait.h"
#include "channels/shm/handover.h"
#include "channels/shm/shared_regions.h"
#include "channels/tuning.h"
#include "control/roster.h"
#include "control/watch.h"

namespace collectives::detail {

/// The memory that a team's ranks on one host share. Its size depends only on how many they are, and
/// pages that are never used cost nothing. Ranks here are the roster's.
///
/// What a rank writes in collectives lies in pages of its own, which it is the first to touch. So they come
/// from its NUMA node.
class Segment {
 public:
  /// The start of a rank's pages. Some CPUs fetch cache lines in pairs, which is why its parts are this far
  /// apart.
  struct Signals {
    struct alignas(2 * cache_line) Flag {
      std::atomic<std::uint64_t> round;
    };

    /// Wakes this rank when it sleeps on its transfers.
    alignas(2 * cache_line) Doorbell transfers;
    /// Wakes the ranks that sleep in a collective. See Rounds.
    alignas(2 * cache_line) Doorbell rounds;
    /// For the steps of a round after the first. They are enough for 32,768 ranks.
    std::array<Flag, 4> relays;
    /// From this rank to the other of a pair.
    Handover handover;
  };

  /// The part of a ring in front of its data.
  static constexpr std::size_t ring_header_bytes = 1536;

  /// The roster's first rank makes the memory and hands it to the others.
  Segment(Roster roster, Watch& watch);
  /// Another rank's view of `other`, at the same address. Only so can ThreadSanitizer see that ranks which
  /// are threads of one process share it. `other` must outlive the view.
  Segment(Roster roster, const Segment& other) noexcept;

  const Roster& roster() const noexcept { return roster_; }

  SharedRegions& regions() noexcept { return regions_; }
  const SharedRegions& regions() const noexcept { return regions_; }

  /// As the first rank found it, since the cores of a host may differ.
  std::size_t second_level_cache() const noexcept { return second_level_cache_; }

  Signals& signals(int rank) const noexcept {
    return *reinterpret_cast<Signals*>(start_ + static_cast<std::size_t>(rank) * rank_bytes_);
  }
  Doorbell& own_doorbell() const noexcept { return signals(roster_.rank).transfers; }
  /// The buffer that `rank` writes in a round of a collective. Each rank has two, which it uses in turn. A
  /// pair of ranks also trade theirs every two rounds, so that each writes to the one that it read, whose
  /// lines are already in its cache: on an EPYC that made 4 KiB to 1 MiB 1.2 to 1.5 times as fast.
  std::byte* slot(int rank, std::uint64_t round) const noexcept {
    const int owner = roster_.size == 2 && (round & 2) != 0 ? 1 - rank : rank;
    return reinterpret_cast<std::byte*>(&signals(owner) + 1) + (round & 1) * slot_bytes_;
  }
  /// A pair's buffer for the `piece`th that `rank` has swapped. These are traded like slots, but by a count
  /// of their own, which the rounds between two long calls do not upset.
  std::byte* swap_buffer(int rank, std::uint64_t piece) const noexcept {
    return slot(rank, piece) + slot_bytes_ - shm_chunk_bytes(2);
  }
  std::byte* ring(int from, int to) const noexcept;
  /// As many bytes as a ring has, which the pipes between two ranks share.
  std::byte* reply_blocks(int one, int other) const noexcept;

 private:
  Roster roster_;
  std::size_t slot_bytes_;
  std::size_t rank_bytes_;
  std::size_t ring_bytes_;
  std::size_t second_level_cache_ = 0;
  Mapping mapping_;
  std::byte* start_;
  SharedRegions regions_;
};

}  // namespace collectives::detail
