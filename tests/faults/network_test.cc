// Worlds in which most ranks have no link to each other, networks that fail in part, and scarce descriptors.
#include <fcntl.h>
#include <fmt/core.h>
#include <linux/if_ether.h>
#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <filesystem>
#include <thread>

#include "base/fd.h"
#include "faults/stage.h"
#include "support/network_namespaces.h"

namespace collectives::test {
namespace {

testing::RankOptions hosts_of(int ranks_per_host, std::vector<int> may_die = {}) {
  return {
      .environment =
          [=](int rank) { return Variables{{"COLLECTIVES_HOST_ID", std::to_string(rank / ranks_per_host)}}; },
      .may_die = std::move(may_die)};
}

void limit_descriptors(rlim_t most) {
  const rlimit limit{most, most};
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &limit), 0);
}

std::ptrdiff_t count_own(const char* kind) {
  return std::distance(std::filesystem::directory_iterator(std::string("/proc/self/") + kind), {});
}

TEST(Descriptors, AndThreadsDoNotGrowWithTheGroups) {
  for (const int ranks_per_host : {1, 2}) {
    const auto body = [] {
      limit_descriptors(64);
      GroupCoordinator world = init({.device = Device::cpu()});
      std::vector<GroupCoordinator> groups;
      const auto add_group = [&] {
        GroupCoordinator& group = groups.emplace_back(*world.split_group({world.ranks()}));
        expect_working(group);
        group.async([&] { group.barrier(); }).wait();
      };
      const auto threads = count_own("task");
      add_group();
      stage::meet(0, 4);
      const auto descriptors = count_own("fd");
      while (groups.size() < 100) add_group();
      EXPECT_LE(count_own("fd"), descriptors);
      const auto deadline = Clock::now() + 20s;
      while (count_own("task") > threads && Clock::now() < deadline) std::this_thread::sleep_for(20ms);
      EXPECT_LE(count_own("task"), threads);
      expect_working(groups[1]);
      groups[1].async([&] { groups[1].barrier(); }).wait();
    };
    stage::run_staged(4, body, hosts_of(ranks_per_host));
  }
}

TEST(Descriptors, ARankThatRunsOutIsBlamedWithTheLimit) {
  for (const int victim : {0, 3}) {
    for (const bool transfers : {false, true}) {
      const auto body = [=] {
        GroupCoordinator world = init({.device = Device::cpu()});
        std::vector<detail::Fd> hoard;
        if (world.rank() == victim) {
          limit_descriptors(64);
          while (hoard.emplace_back(::open("/dev/null", O_RDONLY | O_CLOEXEC))) {
          }
        }
        stage::meet(0, 4);
        const Error error = error_of([&] {
          std::vector<float> data(few);
          if (transfers) world.recv(data, world.prev_rank());
          world.all_reduce(data);
        });
        hoard.clear();
        expect_error(error, ErrorCode::system, {victim}, {"ulimit -n"});
      };
      stage::run_staged(4, body, hosts_of(1));
    }
  }
}

/// Rank 0 has links to 1, 2 and 4 places either way, and the ranks that are 16 away are among those.
constexpr int circle = 18;

TEST(Relays, NameADeadRankAndThenAStoppedOne) {
  const auto body = [] {
    GroupCoordinator world = init({.device = Device::cpu()});
    expect_working(world);
    stage::meet(0, circle);
    if (world.rank() == 9) stage::die();
    expect_error(error_of([&] { world.barrier(); }), ErrorCode::peer_lost, {9});
    GroupCoordinator rest = world.shrink();
    EXPECT_EQ(rest.shrink_report().lost_ranks, std::vector{9});
    expect_working(rest);
    stage::meet(1, circle - 1);
    if (world.rank() == 1) return stage::stop();
    stage::await_stopped(1);
    expect_error(error_of([&] { rest.barrier({.timeout = 2s}); }), ErrorCode::timeout, {1},
                 {"does not answer"});
    stage::meet(2, circle - 2);
    if (world.rank() == 0) stage::resume(1);
  };
  stage::run_staged(circle, body, hosts_of(1, {9}));
}

TEST(Relays, AreReplacedWhenAllThatJoinedTwoRanksHaveLeft) {
  const auto body = [] {
    GroupCoordinator world = init({.device = Device::cpu()});
    std::optional<GroupCoordinator> pair = world.split_group({{0, 9}});
    if (!pair) return;
    stage::meet(0, 2);
    std::this_thread::sleep_for(300ms);
    expect_working(*pair);
    stage::meet(1, 2);
    if (pair->rank() == 1) pair->abort();
    std::vector<float> data(few);
    expect_error(error_of([&] { pair->recv(data, pair->prev_rank(), 0, {.timeout = 20s}); }),
                 ErrorCode::aborted, {9});
    stage::meet(2, 2);
  };
  stage::run_staged(circle, body, hosts_of(1));
}

TEST(Relays, TellOfEveryGroupThatARankDropsAtOnce) {
  const auto body = [] {
    GroupCoordinator world = init({.device = Device::cpu()});
    std::vector<GroupCoordinator> groups;
    while (groups.size() < 5) groups.push_back(*world.split_group({world.ranks()}));
    stage::meet(0, circle);
    if (world.rank() == 9) groups.clear();
    for (GroupCoordinator& group : groups)
      expect_error(error_of([&] { group.barrier(); }), ErrorCode::peer_lost, {9}, {"left the group"});
    expect_working(world);
  };
  stage::run_staged(circle, body, hosts_of(1));
}

// Hosts 0 and 2 have no link to each other.
TEST(Relays, ThatAreAllStoppedGetNoRunningRankBlamed) {
  const auto body = [] {
    GroupCoordinator world = init({.device = Device::cpu()});
    const std::vector stopped = {4, 5, 6, 7, 12, 13, 14, 15};
    std::optional<GroupCoordinator> pair = world.split_group({{1, 9}});
    stage::meet(0, 16);
    if (std::ranges::count(stopped, world.rank()) != 0) return stage::stop();
    std::ranges::for_each(stopped, stage::await_stopped);
    if (world.rank() == 1) pair->abort();
    if (pair) expect_error(error_of([&] { pair->barrier({.timeout = 20s}); }), ErrorCode::aborted, {1});
    stage::meet(1, 8);
    expect_error(error_of([&] { world.barrier({.timeout = 2s}); }), ErrorCode::timeout, stopped);
    GroupCoordinator rest = world.shrink();
    EXPECT_EQ(rest.shrink_report().lost_ranks, stopped);
    expect_working(rest);
    stage::meet(2, 8);
    if (world.rank() == 0) std::ranges::for_each(stopped, stage::resume);
  };
  stage::run_staged(16, body, hosts_of(4));
}

TEST(Firewall, ThatLetsOnlyOneSideCallIsNoObstacle) {
  for (const char* verdict : {"drop", "reject with tcp reset"}) {
    const NetworkNamespaces network(2);
    if (const std::string why = network.obstacle_to_filters(); !why.empty()) GTEST_SKIP() << why;
    const auto body = [&] {
      if (testing::rank() == 1) network.filter(1, fmt::format("tcp flags & (syn | ack) == syn {}", verdict));
      GroupCoordinator world = init({.timeout = 20s, .device = Device::cpu()});
      // Rank 1 makes no call before rank 0's has returned.
      std::vector data{world.rank() + 7};
      if (world.rank() == 0) world.send(data, 1);
      stage::meet(0, 2);
      if (world.rank() == 1) world.recv(data, 0);
      EXPECT_EQ(data[0], 7);
    };
    stage::run_staged(2, body, {.environment = [&](int rank) { return network.environment(rank); }});
  }
}

/// Host 2 stops taking some of host 1's packets, and has two ranks to its one.
void expect_broken_link(const std::string& rule, bool connects_first) {
  const NetworkNamespaces network(3);
  if (const std::string why = network.obstacle_to_filters(); !why.empty()) GTEST_SKIP() << why;
  const auto body = [&] {
    GroupCoordinator world = init({.timeout = 20s, .device = Device::cpu()});
    std::vector<float> in(4 * 100'000);
    std::vector<float> out(in.size());
    if (connects_first) world.all_to_all(in, out);
    stage::meet(0, 4);
    if (world.rank() == 0)
      network.filter(2, fmt::format("ip saddr {} {}", NetworkNamespaces::address(1), rule));
    stage::meet(1, 4);
    const Error error = error_of([&] {
      world.all_to_all(in, out, {.timeout = 1500ms});
      world.barrier({.timeout = 1500ms});
    });
    EXPECT_NE(std::string(error.what()).find("the link between world rank"), std::string::npos)
        << error.what();
    EXPECT_TRUE(error.culprits().size() > 1 && error.culprits().front() == 1) << error.what();
    if (world.rank() == 1) {
      expect_error(error_of([&] { world.shrink(); }), ErrorCode::aborted, {1}, {"broken link"});
    } else {
      GroupCoordinator group = world.shrink();
      EXPECT_EQ(group.shrink_report().lost_ranks, std::vector{1});
      expect_working(group);
    }
  };
  stage::run_staged(4, body,
                    {.environment = [&](int rank) { return network.environment(std::min(rank, 2)); }});
}

TEST(BrokenLink, ThatDropsEverythingIsNamedAndOneEndIsLeftOut) { expect_broken_link("drop", true); }
TEST(BrokenLink, ThatFailsBeforeItsFirstUseIsNamedAndOneEndIsLeftOut) { expect_broken_link("drop", false); }
TEST(BrokenLink, ThatDropsLargePacketsIsNamedAndOneEndIsLeftOut) {
  expect_broken_link("meta length > 1000 drop", true);
}
TEST(BrokenLink, ThatResetsConnectionsIsNamedAndOneEndIsLeftOut) {
  expect_broken_link("meta l4proto tcp reject with tcp reset", true);
}

TEST(Encryption, HidesTheDataUnlessItIsOffAndAlwaysTheSecret) {
  const NetworkNamespaces network(2);
  if (!network.obstacle().empty()) GTEST_SKIP() << network.obstacle();
  const std::string token = "a-secret-that-stays-at-home";
  for (const std::string setting : {"", "off"}) {
    const auto body = [&] {
      const detail::Fd tap(::socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, htons(ETH_P_ALL)));
      ASSERT_TRUE(tap);
      GroupCoordinator world = init({.device = Device::cpu()});
      const std::string data = "some gradients";
      EXPECT_EQ(world.all_gather_bytes(data), std::vector(2, data));
      std::string seen;
      std::string packet(70'000, '\0');
      for (ssize_t got = 0; (got = ::recv(tap.get(), packet.data(), packet.size(), 0)) > 0;)
        seen.append(packet, 0, static_cast<std::size_t>(got));
      EXPECT_EQ(seen.find(data) != std::string::npos, setting == "off");
      EXPECT_EQ(seen.find(token), std::string::npos);
    };
    testing::run_ranks(2, body, {.environment = [&](int rank) {
                         Variables variables = network.environment(rank);
                         variables["COLLECTIVES_ENCRYPT"] = setting;
                         variables["COLLECTIVES_TOKEN"] = token;
                         return variables;
                       }});
  }
}

TEST(Encryption, MustBeTheSameOnAllRanks) {
  stage::run_staged(
      3,
      [] {
        expect_error(error_of([] { init({.device = Device::cpu()}); }), ErrorCode::contract_violation, {2},
                     {"encryption off", "COLLECTIVES_ENCRYPT"});
      },
      {.environment = [](int rank) { return Variables{{"COLLECTIVES_ENCRYPT", rank == 2 ? "off" : "on"}}; }});
}

}  // namespace
}  // namespace collectives::test
