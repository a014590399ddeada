// What a library above the groups needs from them: places, failures, comparisons and memory shared with
// peers.
#include <unistd.h>

#include <array>
#include <thread>

#include "groups/support.h"

namespace collectives::test {
namespace {

/// Ranks 0 and 1 share a host, and rank 2 has another.
void on_two_hosts(const std::function<void(GroupCoordinator&)>& body) {
  const auto run = [&] {
    GroupCoordinator world = init({.timeout = std::chrono::seconds(40), .device = Device::cpu()});
    body(world);
  };
  const auto environment = [](int rank) { return Variables{{"COLLECTIVES_HOST_ID", rank < 2 ? "a" : "b"}}; };
  testing::run_ranks(3, run, {.environment = environment});
}

Error await_failure(const Communicator& group) {
  while (!group.failure()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return *group.failure();
}

TEST(Inspection, ARankHasOnePlaceInEveryGroup) {
  on_two_hosts([](GroupCoordinator& world) {
    const GroupCoordinator reversed = child_of(world, {{2, 1, 0}});
    EXPECT_EQ(reversed.rank_info(0).world_rank, 2);
    EXPECT_EQ(reversed.rank_info(0).host, 1);
    EXPECT_EQ(reversed.rank_info(1).host, 0);
    EXPECT_EQ(reversed.rank_info(2).host, 0);
    EXPECT_EQ(reversed.rank_info(reversed.rank()).pid, ::getpid());
    EXPECT_EQ(reversed.timeout(), std::chrono::seconds(40));
    expect_error(invalid, "the rank is 3", [&] { (void)world.rank_info(3); });
    expect_error(invalid, "the rank is -1", [&] { (void)world.rank_info(-1); });
  });
}

TEST(Inspection, EveryRankLearnsTheReasonOfAnAbort) {
  on_two_hosts([](GroupCoordinator& world) {
    GroupCoordinator group = child_of(world, {{0, 1, 2}});
    EXPECT_FALSE(group.failure());
    group.throw_if_failed();
    world.barrier();
    if (world.rank() == 1) group.abort("the loss is NaN");
    const Error failure = await_failure(group);
    EXPECT_EQ(failure.code(), ErrorCode::aborted);
    EXPECT_THAT(failure.culprits(), ElementsAre(1));
    EXPECT_THAT(failure.what(), HasSubstr("called abort(): the loss is NaN"));
    expect_error(ErrorCode::aborted, "the loss is NaN", [&] { group.throw_if_failed(); });

    EXPECT_FALSE(group.is_superseded());
    EXPECT_FALSE(group.shrink().is_superseded());
    EXPECT_TRUE(group.is_superseded());
    world.barrier();
  });
}

TEST(Inspection, ACauseKeepsItsCodeAndThoseCulpritsThatExist) {
  on_two_hosts([](GroupCoordinator& world) {
    for (const ErrorCode code : {ErrorCode::timeout, invalid}) {
      GroupCoordinator group = child_of(world, {{0, 1, 2}});
      world.barrier();
      if (world.rank() == 0) group.fail(Error(code, "the disk is slow", {2, 3, -1, 1, 2}));
      const Error failure = await_failure(group);
      EXPECT_EQ(failure.code(), code == invalid ? ErrorCode::aborted : code);
      EXPECT_THAT(failure.culprits(), ElementsAre(1, 2));
      EXPECT_STREQ(failure.what(), "the disk is slow");
      world.barrier();
    }
  });
}

TEST(Inspection, ADisagreementBlamesTheMinority) {
  on_two_hosts([](GroupCoordinator& world) {
    GroupCoordinator reversed = child_of(world, {{2, 1, 0}});
    const auto compare = [&](const std::vector<std::string>& values) {
      return reversed.find_disagreement(values, "the seeds differ", "Give one seed.");
    };
    EXPECT_FALSE(compare({"7", "7", "7"}));
    const Error found = compare({"8", "7", "7"}).value();
    EXPECT_EQ(found.code(), violation);
    EXPECT_THAT(found.culprits(), ElementsAre(2));
    EXPECT_THAT(found.what(), HasSubstr("the seeds differ\n  ranks 1"));
    expect_error(invalid, "2 values for 3 ranks", [&] { compare({"7", "7"}); });
    expect_working(reversed);
  });
}

TEST(Inspection, PeersOnOneHostReadEachOthersMemory) {
  on_two_hosts([](GroupCoordinator& world) {
    expect_error(invalid, "a peer is 3", [&] { world.share_with(std::array{3}, 1); });
    expect_error(invalid, "another rank", [&] { world.share_with(std::array{world.rank()}, 1); });
    const std::array peers = {world.prev_rank(), world.next_rank(), world.next_rank()};
    const SharedMemory memory = world.share_with(peers, world.rank() + 1);
    memory.as<std::uint8_t>().back() = static_cast<std::uint8_t>(10 + world.rank());
    world.barrier();
    for (int peer = 0; peer < world.size(); ++peer) {
      const std::span<const std::byte> theirs = memory.of_peer(peer);
      const bool is_near = peer + world.rank() == 1;
      ASSERT_EQ(std::ssize(theirs), is_near ? peer + 1 : 0);
      if (is_near) {
        EXPECT_EQ(std::to_integer<int>(theirs.back()), 10 + peer);
      }
    }
  });
}

}  // namespace
}  // namespace collectives::test
