#pragma once

#include "backends/cpu/transport.h"
#include "backends/shm/segment.h"

namespace collectives::detail {

/// Collectives through shared memory, in rounds. In a round each rank fills its own slot, stores the
/// round's number in the slot's flag, waits for every other flag, and reads the other slots.
///
/// The flag is stored with release and loaded with acquire order, which makes the slot's contents
/// visible. Ranks alternate between two slots, and that makes it safe to write one again: whoever has
/// flagged round r + 1 has finished reading round r.
class ShmTransport final : public FlatTransport {
 public:
  ShmTransport(const Segment& segment, Team& team);

  Records gather_records(const Signature& call, Bytes payload, Watch& watch) override;
  void reduce(const Reduction& reduction, Bytes in, MutableBytes out, int root, Watch& watch) override;
  void reduce_scatter(const Reduction& reduction, std::span<const Bytes> blocks, MutableBytes out,
                      Watch& watch) override;
  void broadcast(Bytes in, MutableBytes out, int root, Watch& watch) override;
  void spread(Bytes mine, std::span<const MutableBytes> into, Watch& watch) override;
  void deal(std::span<const Bytes> to, std::span<const MutableBytes> from, Watch& watch) override;

 private:
  struct Header;

  /// This rank's slot for the coming round, and any rank's for the last one.
  Header& next_header() const noexcept;
  const Header& last_header(int rank) const noexcept;
  /// The same slots' space for bulk data, from the share that is meant for rank `share`.
  std::byte* next_data(int share = 0) const noexcept;
  const std::byte* last_data(int rank, int share = 0) const noexcept;

  void run_round(Watch& watch);
  void await(int rank, Watch& watch);
  /// Reduces `own` with what the last round brought for this rank.
  void reduce_share(const Reduction& reduction, Bytes own, std::byte* out, std::byte* copy);

  const Segment& segment_;
  std::size_t share_bytes_;
  bool crowded_;
  std::uint64_t round_ = 0;
  std::vector<const std::byte*> pointers_;
  Team::Subscription subscription_;
};

}  // namespace collectives::detail
