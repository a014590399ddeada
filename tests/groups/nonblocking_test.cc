// What the conformance suite leaves out of Communicator::nonblocking().
#include "groups/support.h"

namespace collectives::test {
namespace {

static_assert(!std::is_convertible_v<std::vector<float>, Nonblocking::In> &&
              std::is_convertible_v<const std::vector<float>&, Nonblocking::In> &&
              std::is_convertible_v<std::span<float>, Nonblocking::Out> &&
              !std::is_convertible_v<const std::vector<float>&, Nonblocking::Out>);

using NonblockingCalls = OnBackend;
INSTANTIATE_TEST_SUITE_P(On, NonblockingCalls, every_backend(), backend_of);

TEST_P(NonblockingCalls, ReturnBeforeTheOthersComeAndKeepTheirCounts) {
  on_ranks(2, [](GroupCoordinator& world) {
    GroupCoordinator side = child_of(world, {{0, 1}});
    const std::vector mine(world.rank() + 1, world.rank() + 7);
    std::vector<int> all(3);
    std::vector<int> total{1};
    std::vector<std::size_t> counts{1, 2};
    if (world.rank() == 1) side.barrier();
    Work first = world.nonblocking().all_reduce(total);
    Work second = world.nonblocking().all_gather_v(mine, all, counts);
    counts = {9, 9};
    if (world.rank() == 0) {
      EXPECT_FALSE(first.test());
      side.barrier();
    }
    world.all_reduce(total);
    EXPECT_TRUE(first.test() && second.test());
    EXPECT_THAT(total, ElementsAre(4));
    EXPECT_THAT(all, ElementsAre(7, 8, 8));
  });
}

TEST_P(NonblockingCalls, AreRefusedAtOnceAndStillCount) {
  on_ranks(2, [](GroupCoordinator& world) {
    std::vector<int> data(4);
    expect_error(invalid, "the root is 2", [&] { std::ignore = world.nonblocking().broadcast(data, 2); });
    expect_error(invalid, "a quantized one must be", [&] {
      std::ignore = world.nonblocking().all_reduce(data, ReduceOp::sum, {.quantize = true});
    });
    expect_working(world);
    if (world.rank() == 0)
      expect_error(invalid, "the root", [&] { std::ignore = world.nonblocking().broadcast(data, -1); });
    expect_error(violation, "the sequence number", [&] { world.nonblocking().all_reduce(data).wait(); });
  });
}

}  // namespace
}  // namespace collectives::test
