// repair() and grow(), and the newcomers that they admit.
#include <algorithm>
#include <csignal>
#include <thread>

#include "faults/stage.h"
#include "groups/group.h"
#include "support/captured_log.h"
#include "support/network_namespaces.h"
#include "support/newcomers.h"

namespace collectives::test {
namespace {

using WorldRanks = std::vector<int>;

GroupCoordinator join_on_cpu(std::chrono::milliseconds timeout = 20s) {
  return init({.timeout = timeout, .device = Device::cpu()});
}

int own_world_rank(const GroupCoordinator& group) { return group.ranks()[group.rank()]; }

ON_EACH_BACKEND(Repair);

TEST_P(Repair, KeepsTheSizeAndEveryPlaceThroughRepeatedLosses) {
  const auto body = [] {
    const std::vector<WorldRanks> epochs = {{0, 1, 2, 3}, {0, 1, 4, 3}, {5, 1, 4, 3}, {5, 1, 6, 3}};
    const WorldRanks victims = {2, 0, 4};
    // Each newcomer comes when the last has joined.
    if (testing::rank() > 4) stage::await(testing::rank() - 4);
    GroupCoordinator group = join_on_cpu();
    EXPECT_EQ(group.is_newcomer(), testing::rank() >= 4);
    EXPECT_EQ(own_world_rank(group), testing::rank());
    for (int epoch = std::max(testing::rank() - 3, 0);; ++epoch) {
      ASSERT_EQ(group.ranks(), epochs[epoch]);
      if (epoch > 0) {
        EXPECT_EQ(group.shrink_report().lost_ranks, WorldRanks{victims[epoch - 1]});
      }
      expect_working(group);
      expect_working(group.device_group());
      ProcessMesh mesh(group, {{"dp", 2}, {"tp", 2}});
      GroupCoordinator pair = mesh.group("dp");
      expect_working(pair);
      stage::meet(epoch, 4);
      if (epoch == 3) return;
      if (testing::rank() == victims[epoch]) stage::die();
      expect_error(error_of([&] { group.barrier(); }), ErrorCode::peer_lost, {victims[epoch]},
                   {"world rank " + std::to_string(victims[epoch]) + " (pid"});
      const GroupCoordinator old = group;
      group = group.repair();
      EXPECT_EQ(group.rank(), old.rank());
      EXPECT_TRUE(old.is_superseded());
      EXPECT_FALSE(group.is_newcomer());
    }
  };
  stage::run_staged(7, body, with_newcomers_after(4, {.environment = environment, .may_die = {0, 2, 4}}));
}

/// World rank 3 dies, and then the process `victim`, that long after the survivors have begun to repair.
void lose_one_during_repair(int victim, std::chrono::microseconds delay) {
  if (testing::rank() > 4) stage::await(1);
  if (testing::rank() == victim && victim == 4) {
    std::thread([=] {
      stage::await(2);
      stage::arrive(1);
      stage::raise_after(delay, SIGKILL);
    }).detach();
  }
  if (testing::rank() <= 4) stage::meet(3, 5);
  GroupCoordinator group = join_on_cpu();
  if (!group.is_newcomer()) {
    stage::meet(0, 4);
    std::this_thread::sleep_for(50ms);  // so that the first newcomer is likely to be waiting
    if (testing::rank() == 3) stage::die();
    error_of([&] { group.barrier(); });
    stage::arrive(2);
    if (testing::rank() == victim) stage::arrive(1);
    if (testing::rank() == victim) stage::raise_after(delay, SIGKILL);
  }
  for (bool is_whole = group.is_newcomer();;) {
    try {
      if (!is_whole) group = group.repair();
      if (testing::rank() == victim) stage::await(63);
      is_whole = false;
      group.barrier();
      break;
    } catch (const Error& error) {
      ASSERT_TRUE(error.code() == ErrorCode::peer_lost || error.code() == ErrorCode::timeout) << error.what();
    }
  }
  EXPECT_EQ(group.size(), 4);
  if (testing::rank() < 3) {
    EXPECT_EQ(group.rank(), testing::rank());
  }
  expect_working(group);
}

TEST_P(Repair, SurvivesASecondDeathAtAnyMoment) {
  for (int trial = 0; trial < 6; ++trial) {
    const int victim = std::array{0, 4, 2}.at(trial % 3);
    stage::run_staged(
        6, [=] { lose_one_during_repair(victim, 500us * (1 << trial)); },
        with_newcomers_after(4, {.environment = environment, .may_die = {victim, 3}}));
  }
}

TEST_P(Repair, GrowAdmitsThoseWhoWaitAfterTheMembers) {
  const auto body = [] {
    if (testing::rank() >= 2) stage::await(0, 2);
    GroupCoordinator group = join_on_cpu();
    if (!group.is_newcomer()) {
      EXPECT_EQ(group.grow().size(), 2);
      EXPECT_FALSE(group.is_superseded());
      stage::arrive(0);
      GroupCoordinator old = group;
      group = grown_to(3, group);
      EXPECT_EQ(group.rank(), old.rank());
      EXPECT_TRUE(old.is_superseded());
      expect_working(old);
      expect_error(error_of([&] { old.grow(); }), ErrorCode::invalid_argument, {}, {"already called"});
    }
    group = grown_to(5, group);
    EXPECT_EQ(group.ranks(), (WorldRanks{0, 1, 2, 3, 4}));
    expect_working(group);
  };
  stage::run_staged(5, body, with_newcomers_after(2, {.environment = environment}));
}

TEST(Grow, AWorldOfOneGivesItsNewcomersLocalRanksOfTheirOwn) {
  const auto body = [] {
    GroupCoordinator group = grown_to(3, join_on_cpu());
    std::vector<int> local_ranks(3);
    group.all_gather(std::array{group.local_rank()}, local_ranks);
    std::ranges::sort(local_ranks);
    EXPECT_EQ(local_ranks, (std::vector{0, 1, 2}));
  };
  stage::run_staged(
      3, body, with_newcomers_after(1, {.environment = [](int) { return Variables{{"LOCAL_RANK", "0"}}; }}));
}

TEST(Grow, NamesAMemberThatIsLostAndThenRepairWorks) {
  const auto body = [] {
    GroupCoordinator group = join_on_cpu();
    if (!group.is_newcomer()) {
      stage::meet(0, 3);
      if (group.rank() == 1) stage::die();
      expect_error(error_of([&] { group.grow(); }), ErrorCode::peer_lost, {1});
      group = group.repair();
    }
    EXPECT_EQ(group.ranks(), (WorldRanks{0, 3, 2}));
  };
  stage::run_staged(4, body, with_newcomers_after(3, {.may_die = {1}}));
}

TEST(TooFewNewcomers, IsATimeoutOnAllAfterWhichTheyCanShrinkOrTryAgain) {
  for (const bool shrinks : {true, false}) {
    const auto body = [=] {
      if (testing::rank() == 3) stage::await(1, 2);
      stage::meet(testing::rank() == 3 ? 2 : 3, testing::rank() == 3 ? 1 : 3);
      GroupCoordinator group = join_on_cpu(2s);
      if (!group.is_newcomer()) {
        stage::meet(0, 3);
        if (group.rank() == 0) stage::die();
        expect_error(error_of([&] { group.repair(); }), ErrorCode::timeout, {0},
                     {"0 of 1 newcomers", "--join"});
        EXPECT_FALSE(group.is_superseded());
        stage::arrive(1);
        group = shrinks ? grown_to(3, group.shrink()) : group.repair();
      }
      EXPECT_EQ(group.ranks(), shrinks ? (WorldRanks{1, 2, 3}) : (WorldRanks{3, 1, 2}));
      expect_working(group);
    };
    stage::run_staged(4, body, with_newcomers_after(3, {.may_die = {0}}));
  }
}

TEST(RepairMisuse, IsRefusedAndLeavesAWayOn) {
  stage::run_staged(3, [] {
    GroupCoordinator world = join_on_cpu();
    GroupCoordinator child = *world.split_group({{0, 1, 2}});
    expect_error(error_of([&] { child.repair(); }), ErrorCode::invalid_argument, {}, {"split from another"});
    expect_error(error_of([&] { child.grow(); }), ErrorCode::invalid_argument, {}, {"split from another"});
    expect_working(child);
    stage::meet(0, 3);
    expect_error(error_of([&] { world.rank() == 1 ? world.shrink() : world.repair(); }),
                 ErrorCode::contract_violation, {1}, {"shrink()", "repair()"});
    // With nobody lost, it needs no newcomer.
    GroupCoordinator again = world.repair();
    EXPECT_EQ(again.ranks(), world.ranks());
    expect_working(again);
  });
}

TEST(BadNewcomer, IsToldWhyAndHarmsNobody) {
  const auto body = [] {
    if (testing::rank() >= 2) {
      stage::await(0, 2);
      const Error error = error_of([] { join_on_cpu(); });
      if (testing::rank() == 2) expect_error(error, ErrorCode::invalid_argument, {}, {"the secrets differ"});
      if (testing::rank() == 3)
        expect_error(error, ErrorCode::contract_violation, {}, {"the job: version", "encryption off"});
      if (testing::rank() == 4)
        expect_error(error, ErrorCode::invalid_argument, {}, {"COLLECTIVES_JOIN", "host:port"});
      // It is invited, but cannot share memory with the others.
      if (testing::rank() == 5) expect_error(error, ErrorCode::unavailable, {}, {"share no memory"});
      return stage::arrive(1);
    }
    GroupCoordinator world = join_on_cpu();
    stage::arrive(0);
    std::thread watcher([] {
      stage::await(1, 4);
      stage::post("refused");
    });
    for (std::array done{0}; done[0] == 0; world.all_reduce(done)) {
      EXPECT_EQ(world.grow().size(), 2);
      done[0] = stage::posted().empty() ? 0 : 1;
    }
    watcher.join();
    expect_working(world);
  };
  const auto environment = [](int rank) {
    Variables variables{{"COLLECTIVES_CPU_BACKEND", "shm"}};
    if (rank == 2) variables["COLLECTIVES_TOKEN"] = "another secret";
    if (rank == 3) variables["COLLECTIVES_ENCRYPT"] = "off";
    if (rank == 4) variables["COLLECTIVES_JOIN"] = "yes";
    if (rank == 5) variables["COLLECTIVES_HOST_ID"] = "elsewhere";
    return variables;
  };
  stage::run_staged(6, body, with_newcomers_after(2, {.environment = environment}));
}

TEST(Spare, OutwaitsItsTimeoutWhileTheJobRunsAndIsToldWhenItEnds) {
  const auto body = [] {
    if (testing::rank() == 2) {
      stage::await(0, 2);
      return expect_error(error_of([] { join_on_cpu(3s); }), ErrorCode::unavailable, {},
                          {"the job has ended"});
    }
    const GroupCoordinator world = join_on_cpu();
    stage::arrive(0);
    std::this_thread::sleep_for(4s);
  };
  stage::run_staged(3, body, with_newcomers_after(2));
}

/// Each process has a host of its own, but for the last, which has the victim's. Rank 0 hosts the store.
void run_with_restart(int victim, const Variables& of_last, const std::function<void()>& body) {
  const NetworkNamespaces network(3);
  if (!network.obstacle().empty()) GTEST_SKIP() << network.obstacle();
  const auto environment = [&](int rank) {
    Variables variables = network.environment(rank == 3 ? victim : rank);
    variables["WORLD_SIZE"] = "3";
    variables["RANK"] = std::to_string(rank == 3 ? victim : rank);
    if (rank == 3) variables.insert(of_last.begin(), of_last.end());
    return variables;
  };
  stage::run_staged(4, body, {.environment = environment, .may_die = {victim}});
}

TEST(RestartedRank, JoinsInItsPlaceEvenIfItHostedTheStore) {
  for (const int victim : {0, 2}) {
    for (const Variables& variables : {Variables{}, Variables{{"COLLECTIVES_JOIN", "1"}}}) {
      run_with_restart(victim, variables, [=] {
        if (testing::rank() == 3) stage::await(1, 2);
        GroupCoordinator group = join_on_cpu();
        if (!group.is_newcomer()) {
          stage::meet(0, 3);
          if (group.rank() == victim) stage::die();
          error_of([&] { group.barrier(); });
          stage::arrive(1);
          group = group.repair();
        }
        EXPECT_EQ(group.ranks()[victim], 3);
        expect_working(group);
      });
    }
  }
}

TEST(RestartedRank, IsToldHowToJoinAJobThatHasGoneOn) {
  run_with_restart(2, {}, [] {
    if (testing::rank() == 3) {
      stage::await(1, 2);
      const CapturedLog log;
      const Error error = error_of([] { join_on_cpu(4s); });
      EXPECT_NE(std::string(error.what()).find("COLLECTIVES_JOIN=1"), std::string::npos) << error.what();
      EXPECT_NE(log.text().find("is already running"), std::string::npos) << log.text();
      return stage::arrive(2);
    }
    GroupCoordinator group = join_on_cpu();
    stage::meet(0, 3);
    if (group.rank() == 2) stage::die();
    group = group.shrink();
    stage::arrive(1);
    stage::await(2);
    expect_working(group);
  });
}

// The dead rank is all that the survivors' errors name.
TEST(BrokenLinkInRepair, ThatOnlyTheNewGroupFindsCostsOneOfItsEnds) {
  const NetworkNamespaces network(4);
  if (const std::string why = network.obstacle_to_filters(); !why.empty()) GTEST_SKIP() << why;
  const auto body = [&] {
    GroupCoordinator group = join_on_cpu();
    if (!group.is_newcomer()) {
      stage::meet(0, 4);
      if (group.rank() == 3) {
        network.filter(2,
                       "ip saddr " + NetworkNamespaces::address(1) + " tcp flags syn reject with tcp reset");
        stage::die();
      }
      expect_error(error_of([&] { group.barrier(); }), ErrorCode::peer_lost, {3});
      if (group.rank() == 2) return expect_error(error_of([&] { group.repair(); }), ErrorCode::aborted, {2});
      group = group.repair();
    }
    EXPECT_EQ(group.ranks(), (WorldRanks{0, 1, 4, 5}));
    expect_working(group);
  };
  stage::run_staged(6, body,
                    with_newcomers_after(
                        4, {.environment = [&](int rank) { return network.environment(std::min(rank, 3)); },
                            .may_die = {3}}));
}

/// While the three ranks that could relay are stopped, rank 0 takes rank 1 for dead. Unless all three return,
/// there is then no majority without both.
void take_a_rank_for_dead(bool all_return) {
  const NetworkNamespaces network(5);
  if (const std::string why = network.obstacle_to_filters(); !why.empty()) GTEST_SKIP() << why;
  const auto body = [&] {
    GroupCoordinator group = join_on_cpu();
    if (!group.is_newcomer()) {
      stage::meet(0, 5);
      if (group.rank() >= 2) stage::stop();
      if (group.rank() == 0) {
        for (const int relay : {2, 3, 4}) stage::await_stopped(relay);
        network.filter(
            1, "ip saddr " + NetworkNamespaces::address(0) + " meta l4proto tcp reject with tcp reset");
        detail::Team& team = detail::Access::cpu_group_of(group).team();
        team.fail({ErrorCode::timeout, {3, 4}, "silent"});
        while (!team.has_departed(1)) std::this_thread::sleep_for(1ms);
        network.filter(1);
        for (int relay = 2; relay < (all_return ? 5 : 3); ++relay) stage::resume(relay);
      }
      stage::meet(1, all_return ? 5 : 3);
      group = group.repair();
    }
    EXPECT_EQ(group.ranks(), (all_return ? WorldRanks{0, 1, 2, 3, 4} : WorldRanks{0, 1, 2, 5, 6}));
    expect_working(group);
  };
  const auto environment = [&](int rank) { return network.environment(rank < 5 ? rank : 2); };
  stage::run_staged(all_return ? 5 : 7, body,
                    with_newcomers_after(5, {.environment = environment,
                                             .may_die = all_return ? WorldRanks() : WorldRanks{3, 4}}));
}

TEST(RankTakenForDead, KeepsItsVoteAndItsPlaceOnceItIsHeardAgain) { take_a_rank_for_dead(false); }
TEST(RankTakenForDead, CostsRepairNoNewcomer) { take_a_rank_for_dead(true); }

TEST(StoresHost, IsCutOffAndTheOthersGoOnAtFullSizeWithoutIt) {
  const NetworkNamespaces network(4);
  if (const std::string why = network.obstacle_to_filters(); !why.empty()) GTEST_SKIP() << why;
  const auto body = [&] {
    stage::meet(2, 8);
    GroupCoordinator group = join_on_cpu();
    if (!group.is_newcomer()) {
      std::this_thread::sleep_for(
          1500ms);  // in which the spares, that know only the store, learn of the other hosts
      if (group.rank() == 0) network.filter(0, "iifname eth0 drop");
      stage::meet(0, 6);
      error_of([&] {
        while (true) group.barrier({.timeout = 1s});
      });
      if (group.rank() < 2) {
        expect_error(error_of([&] { group.repair(); }), ErrorCode::unavailable, {2, 3, 4, 5}, {"minority"});
        return stage::arrive(1);
      }
      group = group.repair();
    }
    EXPECT_EQ(group.ranks(), (WorldRanks{6, 7, 2, 3, 4, 5}));
    stage::await(1, 2);
    expect_working(group);
  };
  stage::run_staged(
      8, body,
      with_newcomers_after(6, {.environment = [&](int rank) { return network.environment(rank / 2); }}));
}

}  // namespace
}  // namespace collectives::test
