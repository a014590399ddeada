#pragma once

#include <algorithm>
#include <chrono>

namespace collectives::detail {

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;
using Milliseconds = std::chrono::milliseconds;

/// Longer timeouts, no_timeout among them, count as this one, so that sums of times cannot overflow.
inline constexpr Milliseconds longest_timeout = std::chrono::hours(24 * 365 * 50);

/// A destructor cannot report a timeout, so it waits no longer than this for a GPU, even with no_timeout.
inline constexpr Milliseconds longest_closing_wait = std::chrono::minutes(5);

inline TimePoint deadline_after(Milliseconds timeout, TimePoint start = Clock::now()) {
  return start + std::min(timeout, longest_timeout);
}

/// Rounded up, and never negative.
inline Milliseconds time_left(TimePoint deadline) {
  return std::max(std::chrono::ceil<Milliseconds>(deadline - Clock::now()), Milliseconds(0));
}

/// A moment by the wall clock, which other machines can read about right, and back.
inline Clock::rep to_wall_time(TimePoint time) {
  return (std::chrono::system_clock::now().time_since_epoch() + (time - Clock::now())).count();
}
inline TimePoint from_wall_time(Clock::rep wall) {
  return Clock::now() + (Clock::duration(wall) - std::chrono::system_clock::now().time_since_epoch());
}

}  // namespace collectives::detail
