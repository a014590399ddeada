#pragma once

#include <collectives/schedule.h>

namespace collectives::detail {

/// Of stages, layers or micro-batches. It keeps a wrong number from taking all memory.
inline constexpr int largest_plan_count = 1'000'000;

/// Throws invalid_argument, naming `what`, unless `count` lies between `least` and largest_plan_count.
void check_plan_count(std::string_view what, long long count, int least);
/// Throws what make_schedule() would.
void check_schedule(pipeline::Schedule schedule, int stages, int micro_batches, int chunks);

}  // namespace collectives::detail
