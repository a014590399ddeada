// A coordinator sends a call to one of its groups by where the buffers live. Ranks that differ in that wait
// in different groups, where no comparison of calls can see them.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <optional>

#include "control/team.h"

namespace collectives::detail {

/// Finds such ranks, and fails both groups. A call only leaves a note here. The control thread passes on the
/// notes that have grown old, so a job that keeps moving sends nothing.
class Placement {
 public:
  /// For the CPU group and for the device group.
  using Counts = std::array<std::uint64_t, 2>;

  struct Call {
    Signature signature;
    std::uint64_t on_device = 0;
    /// How many calls came before it: collectives, or transfers of its direction with its peer.
    Counts earlier{};
  };

  Placement(Team& cpu, Team& device);
  /// The checks run for as long as the result lives, which both teams must. Notes can be left at any time.
  std::shared_ptr<void> start_checks();

  /// `others` is how many collectives the other group has had.
  void note_collective(const Signature& collective, bool on_device, std::uint64_t others);
  /// Counts a transfer with tag 0, the only tag that both groups take.
  Call count_transfer(const Signature& transfer, bool on_device);
  /// Takes back one that the backend refused.
  void forget_transfer(const Signature& transfer, bool on_device);
  /// The rank waits for a transfer whose group the coordinator chose.
  void note_waiting(const Call& transfer);
  void stop_waiting(const Signature& transfer);

 private:
  struct Aging {
    Call call;
    int ticks = 0;
  };
  struct Peer {
    Counts sends{};
    Counts receives{};
    std::optional<Call> send;
    std::optional<Aging> receive;
    /// The last that the peer has told of.
    std::optional<Call> their_collective;
    std::optional<Call> their_receive;
  };

  void tick();
  std::optional<Failure> compare_collectives();
  std::optional<Failure> compare_transfers(int rank, const Peer& peer) const;

  Team& cpu_;
  Team& device_;
  std::vector<int> members_;
  std::mutex mutex_;
  std::optional<Aging> collective_;
  std::map<int, Peer> peers_;
};

}  // namespace collectives::detail
