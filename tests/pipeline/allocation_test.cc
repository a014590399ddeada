#include <collectives/testing.h>

#include <cstdlib>

#include "base/wait.h"
#include "pipeline/stamp.h"

namespace {
thread_local long allocations = 0;
}

// A sanitizer keeps its own, which check more.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++allocations;
  void* memory = std::malloc(std::max<std::size_t>(bytes, 1));
  return memory != nullptr ? memory : throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
#endif

namespace collectives::pipeline::test {
namespace {

// A process's first wait that got as far as yielding is the one that could read the CPU quota.
COLLECTIVES_TEST(Waits, AllocateNothingEvenTheFirstTime, 1) {
  const std::array all_cores = {detail::Cores::own, detail::Cores::shared, detail::Cores::rationed};
  if (allocations == 0) GTEST_SKIP() << "the sanitizer has its own operator new";
  allocations = 0;
  for (const detail::Cores cores : all_cores) {
    for (detail::Backoff backoff(cores); backoff.pause();) {
    }
  }
  EXPECT_EQ(allocations, 0);
}

// One stage, since the group allocates a little in a wait that sleeps. Its chunks pass packets all the same.
COLLECTIVES_TEST(Pipelines, AllocateNothingOnceTheyHaveSeenTheShapes, 1) {
  const GroupCoordinator world = init({.device = Device::cpu()});
  if (allocations == 0) GTEST_SKIP() << "the sanitizer has its own operator new";
  std::array samples = {StampModel::Sample(0), StampModel::Sample(1), StampModel::Sample(2)};
  const std::array batch = {samples[0].work(), samples[1].work(), samples[2].work()};
  for (const Plan& plan : every_schedule(7, 1, 3)) {
    StampModel model(7);
    Pipeline pipeline(world, model.layers, plan);
    for (int round = 0; round < 10; ++round) {
      if (round == 5) allocations = 0;
      const TraceSpan span = world.trace_span("a name too long for a short string", {{"round", round}});
      pipeline.run(batch);
      for (int number = 0; number < 3 && plan.schedule != Schedule::interleaved; ++number) {
        pipeline.submit(batch[number], round, number);
      }
      if (pipeline.in_flight() > 0) pipeline.stop();
    }
    EXPECT_EQ(allocations, 0) << to_string(plan.schedule);
  }
}

}  // namespace
}  // namespace collectives::pipeline::test
