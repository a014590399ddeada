#include <gtest/gtest.h>
#include <sched.h>

#include "base/thread.h"

namespace collectives::detail {
namespace {

TEST(WakesWithoutPreempting, LastsForItsScopeAndKeepsAPolicyThatTheApplicationChose) {
  std::thread([] {
    const sched_param no_priority{};
    for (const auto& [before, inside] :
         {std::pair(SCHED_OTHER, SCHED_BATCH), std::pair(SCHED_IDLE, SCHED_IDLE)}) {
      ASSERT_EQ(::sched_setscheduler(0, before, &no_priority), 0);
      {
        const WakesWithoutPreempting scope;
        EXPECT_EQ(::sched_getscheduler(0), inside);
      }
      EXPECT_EQ(::sched_getscheduler(0), before);
    }
  }).join();
}

}  // namespace
}  // namespace collectives::detail
