// What a call passes before NCCL sees it. A kernel that is on a stream cannot be taken back, and one that is
// aborted may still move data, so it is the host that waits here and not the stream.
#pragma once

#include <mutex>

#include "backends/cpu/cpu_backend.h"

namespace collectives::detail {

/// NCCL compares nothing, and needs the kernels of all communicators on a GPU to be launched one at a time,
/// in the same order on all ranks. So the hosts compare each collective over a CPU backend, and launch it
/// only while all of them hold their GPU's turn.
class LaunchGate {
 public:
  using Turn = std::unique_lock<std::mutex>;

  /// Every member of the team makes one.
  LaunchGate(int device, Watch& watch);

  /// Returns once every rank has made this same call, and either all capture it or none does.
  Turn pass(const Op& op, bool captured, Watch& watch);
  /// For transfers, whose order is the application's.
  Turn take_turn(Watch& watch);
  /// Whether `fact` holds on any rank. Every member asks.
  bool holds_anywhere(bool fact, Watch& watch) { return vote(fact ? 1 : 0, watch) != 0; }

 private:
  /// The union of all ranks' bits.
  std::uint8_t vote(std::uint8_t bits, Watch& watch);
  [[noreturn]] void fail_on_capture(bool captured, Watch& watch);

  Team& team_;
  std::mutex& turn_;
  CpuBackend hosts_;
};

}  // namespace collectives::detail
