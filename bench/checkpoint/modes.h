// What checkpoint_bench measures. Each mode prints a table.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "base/clock.h"

namespace collectives::bench {

inline double seconds_of(const std::function<void()>& work) {
  const detail::TimePoint start = detail::Clock::now();
  work();
  return std::chrono::duration<double>(detail::Clock::now() - start).count();
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// Each code gets about `mib` MiB of data. Returns whether all gave the same bytes.
bool measure_encoders(std::size_t mib, int rounds);

/// One rank's part. Each has `mib` MiB of state, and writes it to a file in `folder` for comparison. Returns
/// whether the state came back.
bool measure_saves(std::size_t mib, int rounds, const std::string& folder);

}  // namespace collectives::bench
