#pragma once

#include <array>

#include "channels/shm/segment.h"
#include "channels/tuning.h"

namespace collectives::detail {

/// Keeps a segment's ranks in step. In a round each fills its own slot, stores the round's number in the
/// slot's flag, waits until every other has, and reads the other slots.
///
/// The flag is stored with release and loaded with acquire order, which makes the slot's contents
/// visible. Ranks alternate between two slots, and that makes it safe to write one again: whoever has
/// flagged round r + 1 has finished reading round r. A pair writes only to a slot that it has just read, so
/// its ranks may publish one round more than that.
///
/// Among more than shm_round_radix ranks, the wait is a dissemination barrier: in each step a rank hears from
/// a few others, and then raises a flag that stands for them too. So few ranks poll any one cache line.
class Rounds {
 public:
  /// A slot's first cache line. A call of up to 32 bytes needs no other.
  struct Header {
    std::atomic<std::uint64_t> round;
    Signature call;
    std::array<std::byte, 32> payload;  // runs on into the slot
  };
  static_assert(sizeof(Header) == cache_line);

  /// A rank whose flag this one polls.
  struct Source {
    int rank;
    std::size_t step;
  };

  Rounds(const Segment& segment, Team& team);

  /// This rank's slot for the round that it publishes next, and any rank's for the last one.
  std::byte* next_slot() const noexcept { return segment_.slot(rank_, published_ + 1); }
  std::byte* last_slot(int rank) const noexcept { return segment_.slot(rank, awaited_); }
  /// Where `rank` fills the round that is awaited next.
  std::byte* coming_slot(int rank) const noexcept { return segment_.slot(rank, awaited_ + 1); }
  Header& next_header() const noexcept { return *reinterpret_cast<Header*>(next_slot()); }
  const Header& last_header(int rank) const noexcept { return *reinterpret_cast<Header*>(last_slot(rank)); }

  /// A round is these two. What a rank can do alone goes between them.
  void publish() noexcept {
    next_header().round.store(published_ + 1, std::memory_order_release);
    ++published_;
  }
  /// `expected` is how long the others' payloads probably are.
  void await(Watch& watch, std::size_t expected = 0);
  void run(Watch& watch) {
    publish();
    await(watch);
  }

  // All that a wait for the last round polls, and sleeps on.
  std::span<const Source> sources() const noexcept { return sources_; }
  std::atomic<std::uint64_t>& flag_of(Source source) const noexcept {
    if (source.step != 0) return segment_.signals(source.rank).relays[source.step - 1].round;
    return reinterpret_cast<Header*>(last_slot(source.rank))->round;
  }
  /// Ranks that all hear from each other share one, so that the last to come wakes the others at once.
  Doorbell& doorbell_of(int rank) const noexcept {
    return segment_.signals(has_one_step() ? 0 : rank).rounds;
  }

 private:
  bool has_one_step() const noexcept { return segment_.roster().size <= shm_round_radix; }
  void sleep_until_arrival(Source source, Watch& watch);

  const Segment& segment_;
  int rank_;
  Cores cores_;
  std::vector<Source> sources_;
  std::uint64_t published_ = 0;
  std::uint64_t awaited_ = 0;
  std::atomic<Doorbell*> last_slept_on_;
  Team::Subscription subscription_;
};

}  // namespace collectives::detail
