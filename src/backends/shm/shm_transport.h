#pragma once

#include <array>

#include "backends/cpu/transport.h"
#include "channels/shm/segment.h"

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

  Records& gather_records(const Signature& call, Bytes payload, Watch& watch) override;
  void reduce(const Reduction& reduction, Bytes in, MutableBytes out, int root, Watch& watch) override;
  void reduce_scatter(const Reduction& reduction, std::span<const Bytes> blocks, MutableBytes out,
                      Watch& watch) override;
  void broadcast(Bytes in, MutableBytes out, int root, Watch& watch) override;
  void all_gather(Bytes mine, std::span<const MutableBytes> into, Watch& watch) override;
  void all_to_all(std::span<const Bytes> to, std::span<const MutableBytes> from, Watch& watch) override;

 private:
  struct Header;

  void done_with(Bytes part) noexcept override;

  std::byte* slot(int rank, std::uint64_t round) const noexcept;
  void skip_empty_trade() noexcept;
  /// This rank's slot for the coming round, and any rank's for the last one.
  Header& next_header() const noexcept;
  const Header& last_header(int rank) const noexcept;
  /// The same slots' space for bulk data, from the share that is meant for rank `share`.
  std::byte* next_data(int share = 0) const noexcept;
  const std::byte* last_data(int rank, int share = 0) const noexcept;
  std::size_t offset_of(int share) const noexcept;

  /// Bulk copies to this rank's slot, and from another rank's memory.
  void stage(std::byte* to, Bytes from) noexcept;
  void fetch(MutableBytes to, const std::byte* from) noexcept;
  /// Call it after reading `read` bytes that `from` meant for this rank alone, in a round in which this one
  /// staged `staged` bytes.
  void give_back_share(int from, std::size_t read, std::size_t staged) const noexcept;
  /// Copies a piece of the output. `upcoming` is input that is needed next.
  void deliver(std::byte* to, Bytes from, Bytes upcoming = {}) const noexcept;

  /// A round is these two. What a rank can do alone goes between them.
  void publish() noexcept;
  /// `expected` is how long the others' payloads probably are.
  void await_all(Watch& watch, std::size_t expected = 0);
  void run_round(Watch& watch);
  void sleep_until_arrival(int rank, Watch& watch);

  /// Reduces `own` with what `from(rank)` points to for every other rank.
  template <class From>
  void reduce_with(const Reduction& reduction, Bytes own, From from, std::byte* out);
  /// The same for a piece of the output.
  template <class From>
  void reduce_and_deliver(const Reduction& reduction, Bytes own, From from, std::byte* out, Bytes upcoming);
  void reduce_pair(const Reduction& reduction, Bytes in, MutableBytes out, int root, Watch& watch);
  void reduce_shares(const Reduction& reduction, Bytes in, MutableBytes out, Watch& watch);

  /// Offers each rank `input_for(rank)`. If all that any rank offers lies in shared regions, this fills
  /// views_ with what the others offer to this one, and the caller reads those and calls close_views().
  template <class InputFor>
  bool open_views(InputFor input_for, Watch& watch);
  void close_views(Watch& watch);
  void copy_from_views(Bytes own, std::span<const MutableBytes> into, Watch& watch);

  const Segment& segment_;
  std::size_t share_bytes_;
  bool crowded_;
  Traffic& traffic_;
  std::uint64_t round_ = 0;
  std::uint64_t records_round_ = 0;  // the last that gather_records() ran
  /// For even and odd rounds: 2 if an odd number of trades were skipped, which flips Segment::slot()'s
  /// choice.
  std::array<std::uint64_t, 2> skipped_trades_{};
  bool past_cache_ = false;  // for the output of the current call
  Records records_;
  std::vector<std::shared_ptr<const std::byte>> views_;
  Team::Subscription subscription_;
};

}  // namespace collectives::detail
