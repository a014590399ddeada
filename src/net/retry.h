#pragma once

#include <thread>

#include "base/clock.h"

namespace collectives::detail {

/// Paces retries. Each pause is an eighth of the time spent so far, so a server that comes up at once is
/// found at once, and one that takes minutes is not flooded.
class Retry {
 public:
  static constexpr Milliseconds longest_pause{200};

  explicit Retry(TimePoint deadline) noexcept : deadline_(deadline) {}

  /// Sleeps before the next attempt, or returns false once the deadline has passed.
  bool pause() const {
    const TimePoint now = Clock::now();
    if (now >= deadline_) return false;
    const auto delay =
        std::clamp<Clock::duration>((now - start_) / 8, std::chrono::microseconds(250), longest_pause);
    std::this_thread::sleep_for(std::min(delay, deadline_ - now));
    return true;
  }

 private:
  TimePoint start_ = Clock::now();
  TimePoint deadline_;
};

}  // namespace collectives::detail
