#pragma once

#include <cstddef>

#include "base/clock.h"

namespace collectives::test {

/// How often any thread called operator new in that time, among the last 65,536 calls. Processes on one host
/// share the clock, so one of them can choose the times for all.
std::size_t allocations_between(detail::TimePoint start, detail::TimePoint end);

}  // namespace collectives::test
