#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <optional>
#include <thread>

#include "faults/stage.h"

namespace collectives::test {
namespace {

using Ranks = std::vector<int>;
using Calls = std::vector<std::uint64_t>;
using std::this_thread::sleep_for;

ON_EACH_BACKEND(Shrink);

TEST_P(Shrink, KeepsTheOldOrderThroughRepeatedLosses) {
  run(5,
      [](GroupCoordinator& world, int rank) {
        Ranks members = {4, 0, 3, 1, 2};
        GroupCoordinator group = world.split_group({members}).value();
        EXPECT_TRUE(group.shrink_report().completed_calls.empty());
        int cue = 0;
        for (const int victim : {0, 4, 1, 3}) {
          expect_working(group);
          group.barrier();
          group.device_group().barrier();
          stage::meet(cue++, group.size());
          if (rank == victim) stage::die();
          expect_error(error_of([&] { group.barrier(); }), ErrorCode::peer_lost, {victim});

          GroupCoordinator old = group;
          group = old.shrink();
          std::erase(members, victim);
          ASSERT_EQ(group.ranks(), members);
          EXPECT_EQ(group.shrink_report().lost_ranks, Ranks{victim});
          EXPECT_EQ(group.shrink_report().completed_calls, Calls(members.size(), 2));
          EXPECT_EQ(group.shrink_report().completed_device_calls, Calls(members.size(), 1));
          expect_error(error_of([&] { old.device_group().barrier(); }), ErrorCode::peer_lost, {victim});
          expect_error(error_of([&] { old.shrink(); }), ErrorCode::invalid_argument, {}, {"already called"});
        }
        expect_working(group);
      },
      {0, 1, 3, 4});
}

TEST(ShrinkReport, ShowsACallThatOnlySomeSurvivorsFinished) {
  stage::run_staged(
      3,
      [] {
        GroupCoordinator world = init({.cpu_backend = BackendKind::tcp, .device = Device::cpu()});
        const int rank = world.rank();
        // Rank 2 owes rank 0 a message that it cannot read, and dies once rank 1, which needs none, is done.
        void* const unreadable = ::mmap(nullptr, many, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        const std::vector<std::size_t> sent = {rank == 2 ? many : 0, 0, 0};
        const std::vector<std::size_t> expected = {0, 0, rank == 0 ? many : 0};
        std::vector<std::uint8_t> out(expected[2]);
        const auto call = [&] {
          world.all_to_all_v(ConstBuffer(unreadable, sent[0], DataType::uint8), sent, out, expected);
        };
        if (rank == 2) {
          const Work doomed = world.async(call);
          stage::await(0);
          stage::die();
        }
        if (rank == 0) expect_error(error_of(call), ErrorCode::peer_lost, {2});
        if (rank == 1) {
          call();
          stage::arrive(0);
          expect_error(error_of([&] { world.barrier(); }), ErrorCode::peer_lost, {2});
        }
        EXPECT_EQ(world.shrink().shrink_report().completed_calls, (Calls{0, 1}));
      },
      {.may_die = {2}});
}

TEST_P(Shrink, KeepsEveryoneAfterAMismatchEvenASlowOrABusyRank) {
  run(3, [](GroupCoordinator& world, int rank) {
    std::vector<float> data(rank == 1 ? 1 : 2);
    Work queued = world.async([&] {
      expect_error(error_of([&] { world.all_reduce(data); }), ErrorCode::contract_violation, {1});
      stage::arrive(0);
      if (rank == 0) sleep_for(300ms);
    });
    stage::await(0, 3);
    if (rank == 1) sleep_for(1300ms);
    GroupCoordinator group = world.shrink();
    EXPECT_EQ(group.ranks(), world.ranks());
    EXPECT_TRUE(group.shrink_report().lost_ranks.empty());
    expect_working(group);
  });
}

/// Shrinks until a group works. `victim` gets `signal` at `moment`, a fraction of the time that a shrink
/// takes.
void lose_one_during_shrink(GroupCoordinator group, int victim, int signal, double moment) {
  const int rank = group.rank();
  stage::meet(2, 5);
  const Clock::time_point start = Clock::now();
  group = group.shrink();
  const auto delay = std::chrono::duration_cast<std::chrono::microseconds>((Clock::now() - start) * moment);
  stage::meet(0, 5);
  if (rank == 4) stage::die();
  if (rank == victim) {
    stage::raise_after(delay, signal);
    group = group.shrink();
    stage::await(1);
  }
  for (bool works = false; !works;) {
    group = group.shrink();
    try {
      group.barrier();
      works = true;
    } catch (const Error& error) {
      expect_error(error, signal == SIGKILL ? ErrorCode::peer_lost : ErrorCode::timeout, {victim});
    }
  }
  Ranks left = {0, 1, 2, 3};
  std::erase(left, victim);
  EXPECT_EQ(group.ranks(), left);
  expect_working(group);
}

TEST_P(Shrink, SurvivesASecondDeathAtAnyMoment) {
  constexpr int trials = 8;
  for (int trial = 0; trial < trials; ++trial) {
    run(5,
        [=](GroupCoordinator& world, int) {
          lose_one_during_shrink(world, trial % 4, SIGKILL, 1.0 * trial / trials);
        },
        {trial % 4, 4});
  }
}

TEST_P(Shrink, SurvivesARankThatStopsDuringIt) {
  run(5,
      [](GroupCoordinator& world, int) {
        lose_one_during_shrink(world.split_group({world.ranks()}, {.timeout = 1500ms}).value(), 1, SIGSTOP,
                               0.4);
      },
      {1, 4});
}

TEST_P(Shrink, GathersRanksThatWaitInOtherGroups) {
  run(5,
      [](GroupCoordinator& world, int rank) {
        // Only rank 1 sees the failure. Rank 2 waits for it, rank 3 for rank 2, and rank 4 in the world.
        auto first = world.split_group({{0, 1}, {2, 3}});
        auto second = world.split_group({{1, 2}});
        stage::meet(0, 5);
        if (rank == 0) stage::stop();
        std::vector<float> data(few);
        const Error error = error_of([&] {
          if (rank == 1) first->barrier({.timeout = 300ms});
          if (rank == 2) second->barrier();
          if (rank == 3) first->recv(data, 0);
          if (rank == 4) world.barrier();
        });
        expect_error(error, ErrorCode::timeout, {0});
        GroupCoordinator group = world.shrink();
        EXPECT_EQ(group.ranks(), (Ranks{1, 2, 3, 4}));
        expect_working(group);
      },
      {0});
}

TEST_P(Shrink, TurnsAwayARankThatWakesAfterItWasVotedOut) {
  run(4, [](GroupCoordinator& world, int rank) {
    if (rank == 1) stage::stop();
    expect_error(error_of([&] {
                   // The sleeper's first call can still be matched with what the others left in memory.
                   while (true) world.barrier({.timeout = rank == 1 ? 20s : 500ms});
                 }),
                 ErrorCode::timeout, {1});
    if (rank == 1) {
      world.abort();
      expect_error(error_of([&] { world.shrink(); }), ErrorCode::aborted, {1}, {"went on without it"});
      stage::arrive(0);
      return;
    }
    GroupCoordinator group = world.shrink();
    EXPECT_EQ(group.ranks(), (Ranks{0, 2, 3}));
    if (rank == 0) {
      stage::resume(1);
      stage::await(0);
    }
    expect_working(group);
  });
}

/// Makes rank 0 the host of the library's store.
class StageStore final : public Store {
 public:
  void set(const std::string& /*key*/, const std::string& value) override { stage::post(value); }
  std::optional<std::string> get(const std::string& /*key*/, std::chrono::milliseconds timeout) override {
    for (const auto deadline = Clock::now() + timeout; stage::posted().empty(); sleep_for(1ms)) {
      if (Clock::now() >= deadline) return std::nullopt;
    }
    return stage::posted();
  }
};

TEST_P(Shrink, NeedsNoStore) {
  for (const int victim : {0, 2}) {
    stage::run_staged(4,
                      [=] {
                        StageStore store;
                        GroupCoordinator world = init(testing::rank(), 4, store, {.device = Device::cpu()});
                        stage::meet(0, 4);
                        if (world.rank() == victim) stage::die();
                        expect_error(error_of([&] { world.barrier(); }), ErrorCode::peer_lost, {victim});
                        expect_within(1s);
                        Ranks left = {0, 1, 2, 3};
                        std::erase(left, victim);
                        EXPECT_EQ(world.shrink().ranks(), left);
                      },
                      {.environment = environment, .may_die = {victim}});
  }
}

}  // namespace
}  // namespace collectives::test
