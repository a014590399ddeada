// Waiting for a GPU, which can only be polled if the wait is to end when the group fails.
#pragma once

#include <fmt/core.h>

#include <thread>

#include "base/text.h"
#include "base/wait.h"
#include "control/watch.h"

namespace collectives::detail {

/// Spins, and then naps for an eighth of the time that has passed, which bounds how late it can be.
class Pacer {
 public:
  explicit Pacer(const Team& team) noexcept : backoff_(team.cores()) {}

  /// Returns whether it slept.
  bool pause() {
    if (backoff_.pause()) return false;
    if (asleep_since_ == TimePoint{}) asleep_since_ = Clock::now();
    std::this_thread::sleep_for(
        std::min<Clock::duration>((Clock::now() - asleep_since_) / 8, Milliseconds(1)));
    return true;
  }

 private:
  Backoff backoff_;
  TimePoint asleep_since_{};
};

/// The deadline of a wait for the application's own work on a stream. It comes a little late, so that
/// whoever can see a cause behind the delay, such as another group's call on that stream, speaks first.
inline void check_own_stream(Watch& watch, TimePoint since, Milliseconds timeout) {
  if (Clock::now() < deadline_after(timeout, since) + 2 * ControlPlane::patience) return;
  watch.fail(watch.team().own_failure(
      ErrorCode::timeout,
      fmt::format("has waited {} for earlier work on its CUDA stream", format_duration(timeout))));
}

}  // namespace collectives::detail
