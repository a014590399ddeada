#pragma once

#include "backends/cpu/transport.h"
#include "channels/shm/rounds.h"

namespace collectives::detail {

/// Collectives through shared memory, in Rounds.
class ShmTransport final : public FlatTransport {
 public:
  ShmTransport(const Segment& segment, Team& team);

  Records& gather_records(const Signature& call, Bytes payload, Watch& watch) override;
  void reduce(const Reduction& reduction, Bytes in, MutableBytes out, int root, Watch& watch) override;
  void reduce_scatter(const Reduction& reduction, std::span<const Bytes> blocks, MutableBytes out,
                      Watch& watch) override;
  void broadcast(Bytes in, MutableBytes out, int root, Watch& watch) override;
  void all_gather(Bytes mine, std::span<const MutableBytes> into, Watch& watch) override;
  void all_to_all(std::span<const Bytes> to, std::span<const MutableBytes> from, Watch& watch) override;

 private:
  void done_with(Bytes part) noexcept override;

  /// The space for bulk data in this rank's next slot and in any rank's last, from the share that is meant
  /// for rank `share`.
  std::byte* next_data(int share = 0) const noexcept { return rounds_.next_slot() + offset_of(share); }
  const std::byte* last_data(int rank, int share = 0) const noexcept {
    return rounds_.last_slot(rank) + offset_of(share);
  }
  /// A pair has one reader for each slot. With the same offset both ways, a rank writes the lines it read.
  std::size_t offset_of(int share) const noexcept {
    return sizeof(Rounds::Header) + (size() == 2 ? 0 : static_cast<std::size_t>(share) * share_bytes_);
  }

  /// Bulk copies to this rank's slot, and from another rank's memory.
  void stage(std::byte* to, Bytes from) noexcept;
  void fetch(MutableBytes to, const std::byte* from) noexcept;
  /// Call it after reading `read` bytes that `from` meant for this rank alone, in a round in which this one
  /// staged `staged` bytes.
  void give_back_share(int from, std::size_t read, std::size_t staged) const noexcept;
  /// Copies a piece of the output. `upcoming` is input that is needed next.
  void deliver(std::byte* to, Bytes from, Bytes upcoming = {}) const noexcept;
  /// The same for the reduction of `inputs`, which it moves on.
  void deliver(const Reduction& reduction, std::span<const std::byte*> inputs, MutableBytes out,
               Bytes upcoming, SideCopy refill = {}) const noexcept;

  /// Every rank's part of a reduction: `own`, and what `from(rank)` points to for the others.
  template <class From>
  std::span<const std::byte*> operands(Bytes own, From from) {
    for (int other = 0; other < size(); ++other) {
      records_.payloads[other] = other == rank() ? own.data() : from(other);
    }
    traffic_.shared_bytes_read += own.size() * (records_.payloads.size() - 1);
    return records_.payloads;
  }
  void reduce_shares(const Reduction& reduction, Bytes in, MutableBytes out, Watch& watch);

  // For two ranks, in shm_pair.cc.
  int peer() const noexcept { return 1 - rank(); }
  template <class Take>
  void swap_with_peer(Bytes given, Watch& watch, Take take);
  template <class Take>
  void hand_over(Bytes given, std::size_t wanted, Watch& watch, Take take);
  /// Reduces `own` with as many bytes that the peer gives.
  void swap_and_reduce(const Reduction& reduction, Bytes given, Bytes own, MutableBytes out, Watch& watch);
  /// Also copies `own` to `own_out`, unless that is empty. All are equally long.
  void swap_and_copy(Bytes given, MutableBytes out, Bytes own, MutableBytes own_out, Watch& watch);
  void reduce_at_one(const Reduction& reduction, Bytes in, MutableBytes out, Watch& watch);
  void copy_to_one(Bytes in, MutableBytes out, Watch& watch);

  /// Offers each rank `input_for(rank)`. If all that any rank offers
  /// lies in shared regions, this fills views_ with what the others offer to this one, and the caller reads
  /// those and calls close_views().
  template <class InputFor>
  bool open_views(InputFor input_for, Watch& watch);
  void close_views(Watch& watch);
  void copy_from_views(Bytes own, std::span<const MutableBytes> into, Watch& watch);

  const Segment& segment_;
  Rounds rounds_;
  std::size_t share_bytes_;
  Traffic& traffic_;
  std::uint64_t pieces_swapped_ = 0;
  bool past_cache_ = false;  // for the output of the current call
  Records records_;
  std::vector<std::shared_ptr<const std::byte>> views_;
};

}  // namespace collectives::detail
