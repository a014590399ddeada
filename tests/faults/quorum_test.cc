// Who may go on, when others are dead, stopped or have gone on by themselves.
#include "control/quorum.h"

#include <random>
#include <thread>

#include "control/overlay.h"
#include "control/topology.h"
#include "faults/stage.h"
#include "groups/group.h"

namespace collectives::test {
namespace {

ON_EACH_BACKEND(Quorum);

TEST_P(Quorum, OneSurvivorGoesOnIfAllOthersAreDead) {
  run(5,
      [](GroupCoordinator& world, int rank) {
        if (rank != 3) stage::die();
        EXPECT_EQ(world.shrink().ranks(), std::vector{3});
      },
      {0, 1, 2, 4});
}

TEST_P(Quorum, AMinorityWaitsForTheStoppedAndCanTryAgain) {
  run(3, [](GroupCoordinator& world, int rank) {
    if (rank != 0) {
      stage::stop();
    } else {
      for (const int other : {1, 2}) stage::await_stopped(other);
      error_of([&] { world.barrier({.timeout = 300ms}); });
      expect_error(error_of([&] { world.shrink(); }), ErrorCode::unavailable, {1, 2}, {"minority"});
      for (const int other : {1, 2}) stage::resume(other);
    }
    stage::meet(0, 3);
    GroupCoordinator group = world.shrink();
    EXPECT_EQ(group.size(), 3);
    expect_working(group);
  });
}

TEST_P(Quorum, EitherHalfCanWinATieAtTheStore) {
  run(4,
      [](GroupCoordinator& world, int rank) {
        if (rank < 2) stage::stop();
        for (const int other : {0, 1}) stage::await_stopped(other);
        error_of([&] { world.barrier({.timeout = 300ms}); });
        EXPECT_EQ(world.shrink().ranks(), (std::vector{2, 3}));
      },
      {0, 1});
}

// Ranks 0, 1 and 2 could have gone on, and rank 0 may be all that is left of them.
TEST_P(Quorum, ADeadRankKeepsItsVoteAgainstThoseItLeftBehind) {
  run(5,
      [](GroupCoordinator& world, int rank) {
        detail::Team& team = detail::Access::cpu_group_of(world).team();
        if (rank < 3) detail::Voter(team).join_quorum(std::array{0, 1, 2});
        stage::meet(0, 5);
        if (rank == 1 || rank == 2) stage::die();
        for (const int dead : {1, 2}) {
          while (!team.has_departed(dead)) std::this_thread::sleep_for(1ms);
        }
        if (rank == 3) {
          // The witnesses may be a moment behind.
          while (!count_votes(team, std::array{0, 3}, 1, false).is_quorum) std::this_thread::sleep_for(1ms);
          const detail::Count count = count_votes(team, std::array{3, 4}, 1, false);
          EXPECT_FALSE(count.is_quorum);
          EXPECT_EQ(count.absent, (std::vector{0, 1, 2}));
        }
        stage::meet(1, 3);
      },
      {1, 2});
}

TEST_P(Quorum, ARankThatCameBackOutlivesThoseThatHadSetOutWithoutIt) {
  const auto body = [] {
    stage::meet(2, 3);
    GroupCoordinator world = init({.timeout = 2s, .device = Device::cpu()});
    if (world.rank() == 2) {
      stage::stop();
    } else {
      stage::await_stopped(2);
      error_of([&] { world.barrier({.timeout = 300ms}); });
      expect_error(error_of([&] { world.repair(); }), ErrorCode::timeout, {2});
      if (world.rank() == 0) stage::resume(2);
    }
    stage::meet(0, 3);
    GroupCoordinator group = world.shrink();
    ASSERT_EQ(group.size(), 3);
    stage::meet(1, 3);
    if (group.rank() != 2) stage::die();
    EXPECT_EQ(group.shrink().ranks(), std::vector{2});
  };
  stage::run_staged(3, body, {.environment = environment, .may_die = {0, 1}});
}

TEST_P(Quorum, ALinkThatOnceBrokeCostsNobodyInALaterFailure) {
  run(3, [](GroupCoordinator& world, int /*rank*/) {
    detail::Team& team = detail::Access::cpu_group_of(world).team();
    team.plane()->overlay().report_broken_link({1, 2});
    team.fail({ErrorCode::timeout, {1, 2}, "silent"});
    stage::meet(0, 3);
    EXPECT_EQ(world.shrink().size(), 3);
  });
}

// It plays a rank whose verdict arrives once a partition has healed.
TEST(CutOffRank, IsBlamedByThoseThatItCouldNotHear) {
  const auto body = [] {
    GroupCoordinator world = init({.device = Device::cpu()});
    stage::meet(0, 4);
    if (world.rank() == 2) stage::stop();
    if (world.rank() == 3) {
      stage::await_stopped(2);
      std::this_thread::sleep_for(600ms);
      detail::Access::cpu_group_of(world).team().fail(
          {ErrorCode::timeout, {0, 1, 2}, "silent", 3, {0, 1, 2}});
      stage::resume(2);
    }
    while (!world.failure()) std::this_thread::sleep_for(1ms);
    // A rank that was stopped, or that a busy machine kept from running, has to believe it.
    const bool believes = world.failure()->culprits() == std::vector{0, 1, 2};
    if (world.rank() >= 2) {
      EXPECT_TRUE(believes);
    } else if (!believes) {
      expect_error(*world.failure(), ErrorCode::timeout, {3}, {"was cut off"});
      stage::post("blamed");
    }
    stage::meet(1, 4);
    EXPECT_EQ(stage::posted(), "blamed");
  };
  stage::run_staged(4, body, {.environment = [](int rank) {
                      return Variables{{"COLLECTIVES_HOST_ID", std::to_string(rank)}};
                    }});
}

TEST(Lifelines, JoinEveryRankToTheNearHostsBothWays) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<int> hosts(2 + random() % 20);
    for (int& host : hosts) host = static_cast<int>(random() % (2 + trial % 8)) - 1;
    std::set<int> all(hosts.begin(), hosts.end());
    all.erase(-1);
    for (int rank = 0; rank < std::ssize(hosts); ++rank) {
      if (hosts[rank] < 0) continue;
      std::set<int> reached;
      for (const int other : detail::lifeline_partners(hosts, rank)) {
        reached.insert(hosts[other]);
        EXPECT_EQ(std::ranges::count(detail::lifeline_partners(hosts, other), rank), 1);
      }
      EXPECT_FALSE(reached.contains(hosts[rank]));
      EXPECT_EQ(reached.size(), std::min<std::size_t>(all.size() - 1, 4));
    }
  }
}

}  // namespace
}  // namespace collectives::test
