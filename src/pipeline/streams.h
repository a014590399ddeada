#pragma once

#include <array>
#include <optional>

#include "base/clock.h"
#include "cuda/runtime.h"

namespace collectives::detail {

/// A stage's device. On a GPU, computing is one sequence, which starts and ends on the home stream and may
/// visit layers' streams on the way. Transfers run beside it, in a lane for each neighbour. On a CPU all of
/// this does nothing.
class StageStreams {
 public:
  void open(Device device, std::optional<Stream> home);

  Device device() const noexcept { return device_; }
  /// Null on a CPU.
  const Cuda* cuda() const noexcept { return cuda_; }
  Stream home() const noexcept { return home_; }
  Stream current() const noexcept { return current_; }
  Stream lane(bool to_next) const noexcept { return lanes_[to_next ? 1 : 0].get(); }

  /// Makes the device current.
  std::optional<DeviceScope> enter() const;
  /// Goes on computing in `stream`.
  void switch_to(Stream stream);
  /// Orders the home stream after everything.
  void join();
  /// Waits on the host for the home stream, but not past `deadline`. It needs no working group.
  void drain(TimePoint deadline);

 private:
  void order(Stream earlier, Stream later);

  Device device_ = Device::cpu();
  const Cuda* cuda_ = nullptr;
  OwnedStream own_home_;
  Stream home_;
  Stream current_;
  std::array<OwnedStream, 2> lanes_;
  Event baton_;
};

}  // namespace collectives::detail
