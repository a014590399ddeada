// What a framework or an interpreter needs: GroupStore and WhileWaiting.
#include <thread>

#include "groups/support.h"

namespace collectives::test {
namespace {

using namespace std::chrono_literals;

TEST(GroupStore, MembersShareKeysThatNoOtherGroupSees) {
  testing::run_ranks(2, [] {
    GroupCoordinator world = init({.device = Device::cpu()});
    GroupStore store(world);
    store.set(std::to_string(world.rank()), std::string("a\0b", 3));
    EXPECT_EQ(store.get(std::to_string(world.next_rank()), 1min), std::string("a\0b", 3));
    EXPECT_EQ(store.get("absent", 10ms), std::nullopt);
    EXPECT_EQ(GroupStore(child_of(world, {{0, 1}})).get("0", 0ms), std::nullopt);
    EXPECT_TRUE(store.erase(std::to_string(world.next_rank())));
    EXPECT_FALSE(store.erase(std::to_string(world.next_rank())));
    store.set("old", "");
    world.barrier();
    GroupCoordinator successor = world.shrink();
    EXPECT_EQ(GroupStore(successor).get("old", 0ms), std::nullopt);
    successor.barrier();
  });
}

TEST(GroupStore, CompareAndSetLosesNoUpdate) {
  testing::run_ranks(3, [] {
    GroupCoordinator world = init({.device = Device::cpu()});
    GroupStore store(world);
    std::optional<std::string> seen;
    for (int added = 0; added < 20;) {
      const std::optional<std::string> before = store.compare_and_set("tally", seen, seen.value_or("") + "x");
      if (std::exchange(seen, before) == before) ++added;
    }
    world.barrier();
    EXPECT_EQ(store.get("tally", 0ms), std::string(60, 'x'));
    EXPECT_EQ(store.compare_and_set("absent", "", "value"), std::nullopt);
    EXPECT_EQ(store.get("absent", 0ms), std::nullopt);
    world.barrier();
  });
}

class Waiting : public OnBackend {};
INSTANTIATE_TEST_SUITE_P(Backends, Waiting, every_backend(), backend_of);

TEST_P(Waiting, TheCallbackMayUseAnotherGroupAndTheCallGoesOn) {
  on_ranks(2, [](GroupCoordinator& world) {
    GroupCoordinator side = child_of(world, {{0, 1}});
    std::vector<int> value{1};
    const std::vector<std::function<void()>> calls{
        [&] { world.all_reduce(value); },
        [&] { world.rank() == 0 ? world.recv(value, 1) : world.send(value, 0); },
        [&] { world.rank() == 0 ? world.irecv(value, 1).wait() : world.send(value, 0); }};
    for (const auto& call : calls) {
      // Rank 1 makes the call only once rank 0's callback has run.
      std::optional<WhileWaiting> scope;
      bool has_run = false;
      if (world.rank() == 1) side.barrier();
      if (world.rank() == 0) {
        scope.emplace([&] {
          if (!std::exchange(has_run, true)) side.barrier();
        });
      }
      call();
      EXPECT_EQ(value[0], 2);
    }
  });
}

TEST_P(Waiting, ACallbackThatOutlastsTheTimeoutBlamesNoRankThatCameMeanwhile) {
  on_ranks(2, [](GroupCoordinator& world) {
    GroupCoordinator side = child_of(world, {{0, 1}});
    if (world.rank() == 1) {
      side.barrier();
      return world.barrier();
    }
    bool has_run = false;
    const WhileWaiting scope([&] {
      if (std::exchange(has_run, true)) return;
      side.barrier();
      std::this_thread::sleep_for(1200ms);
    });
    EXPECT_NO_THROW(world.barrier({.timeout = 1s}));
  });
}

TEST_P(Waiting, TheCallbackMayAbortTheCall) {
  on_ranks(2, [](GroupCoordinator& world) {
    GroupCoordinator stuck = child_of(world, {{0, 1}});
    if (world.rank() == 0) {
      const WhileWaiting scope([&] { stuck.abort("enough"); });
      expect_error(ErrorCode::aborted, "enough", [&] { stuck.barrier(); });
    }
    world.barrier();
  });
}

}  // namespace
}  // namespace collectives::test
