// What comes back after ranks are lost and shards are corrupted.
#include <sched.h>
#include <sys/mount.h>

#include <csignal>

#include "checkpoint/manager.h"
#include "checkpoint/states.h"
#include "support/scratch.h"

namespace collectives::checkpoint::test {
namespace {

/// A rank that is outside the restoring group is as good as dead, and can be lost again in the next pattern.
void try_every_pattern(Losses to_bear, Losses expected) {
  GroupCoordinator world = init();
  Checkpointer checkpoints(world, to_bear);
  save_sample(checkpoints, 7);
  EXPECT_TRUE(checkpoints.bearable() == expected);
  std::vector<std::tuple<std::vector<int>, std::vector<int>, bool>> patterns;
  for (unsigned pattern = 0; pattern + 1 < 1U << world.size(); ++pattern) {
    auto& [left, lost, survives] = patterns.emplace_back();
    for (int rank = 0; rank < world.size(); ++rank)
      ((pattern >> rank & 1) != 0 ? lost : left).push_back(rank);
    survives = checkpoints.survives(lost);
  }
  for (const auto& [left, lost, survives] : patterns) {
    const std::optional<GroupCoordinator> group = world.split_group({left});
    if (!group) continue;
    const auto restore = [&] { return checkpoints.restore(*group, [&](int) { return group->size() - 1; }); };
    if (survives) {
      expect_restored(restore(), 7, at_heir(left.back(), lost));
    } else {
      expect_error(ErrorCode::unavailable, "could bear the loss of " + std::to_string(expected.ranks),
                   restore);
      EXPECT_TRUE(Sample(my_rank(), 7).is_in(*checkpoints.own_state()));
    }
  }
}

COLLECTIVES_TEST(Losses, EveryPatternOfFiveRanksGoesAsPromised, 5) {
  try_every_pattern({.ranks = 2}, {2, 0});
}

collectives::testing::RankOptions on_hosts_of(int ranks) {
  return {.environment = [ranks](int rank) {
    return std::map<std::string, std::string>{{"COLLECTIVES_HOST_ID", std::to_string(rank / ranks)},
                                              {"COLLECTIVES_SOCKET_IFNAME", "lo"}};
  }};
}

TEST(Losses, EveryPatternOfTwoHostsGoesAsPromised) {
  run_ranks(4, [] { try_every_pattern({.hosts = 1}, {1, 1}); }, on_hosts_of(2));
}

void expect_the_default_to_bear_half(GroupCoordinator world, const std::vector<int>& left,
                                     const std::vector<int>& lost) {
  Checkpointer checkpoints(world);
  save_sample(checkpoints, 1);
  if (const std::optional<GroupCoordinator> group = world.split_group({left})) {
    expect_restored(checkpoints.restore(*group, [](int) { return 0; }), 1, at_heir(left[0], lost));
  }
}

TEST(DefaultLosses, IncludeAHost) {
  const auto body = [] {
    const GroupCoordinator world = init();
    EXPECT_TRUE(Checkpointer(world, {}).bearable() == (Losses{1, 1}));
    EXPECT_TRUE(Checkpointer(world, {.ranks = 2}).survives({4, 5, 6, 7}));
    EXPECT_TRUE(Checkpointer(world, {.hosts = 0}).bearable() == (Losses{1, 0}));
    EXPECT_TRUE(Checkpointer(world, {.ranks = 0}).bearable() == (Losses{0, 0}));
    expect_the_default_to_bear_half(world, {0, 1, 2, 3}, {4, 5, 6, 7});
  };
  run_ranks(8, body, on_hosts_of(4));
}

TEST(DefaultLosses, IncludeAMachineWhoseRanksHaveAContainerEach) {
  const auto body = [] {
    const detail::Scratch folder;
    folder.write("id", std::to_string(my_rank() / 2));
    if (::unshare(CLONE_NEWNS) != 0 || ::mount("none", "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
        ::mount((folder / "id").c_str(), "/proc/sys/kernel/random/boot_id", nullptr, MS_BIND, nullptr) != 0) {
      GTEST_SKIP() << "this machine does not let a rank have mounts of its own";
    }
    expect_the_default_to_bear_half(init(), {0, 1}, {2, 3});
  };
  run_ranks(4, body, on_hosts_of(1));
}

COLLECTIVES_TEST(DefaultLosses, AreNoneOnOneRank, 1) {
  const GroupCoordinator world = init();
  Checkpointer checkpoints(world);
  save_sample(checkpoints, 1);
  EXPECT_TRUE(checkpoints.bearable() == (Losses{0, 0}));
  expect_restored(checkpoints.restore(world), 1, {});
  expect_error(ErrorCode::invalid_argument, "can bear only",
               [&] { const Checkpointer made(world, {.ranks = 1}); });
}

void lose(GroupCoordinator& group, int world_rank) {
  group.barrier();
  if (my_rank() == world_rank) (void)std::raise(SIGKILL);
  error_of(ErrorCode::peer_lost, [&] { group.barrier(); });
  group = group.shrink();
}

TEST(Losses, AddUpUntilTheNextSave) {
  constexpr std::size_t scale = 3'000'001;  // several chunks
  const auto body = [] {
    GroupCoordinator group = init();
    Checkpointer checkpoints(group, {.ranks = 2});
    save_sample(checkpoints, 1, scale);
    save_sample(checkpoints, 2, scale);
    lose(group, 0);
    expect_error(ErrorCode::invalid_argument, "call restore()", [&] { save_sample(checkpoints, 3); });
    expect_restored(checkpoints.restore(group), 2, at_heir(1, {0}), scale);
    EXPECT_TRUE(checkpoints.bearable() == (Losses{1, 0}));
    EXPECT_TRUE(checkpoints.survives({3}) && !checkpoints.survives({2, 3}));

    lose(group, 3);
    expect_restored(checkpoints.restore(group, [](int) { return 1; }), 2, at_heir(2, {0, 3}), scale);
    EXPECT_TRUE(checkpoints.bearable() == (Losses{0, 0}));
    save_sample(checkpoints, 3, scale);
    EXPECT_TRUE(checkpoints.bearable() == (Losses{1, 0}));

    lose(group, 2);
    expect_restored(checkpoints.restore(group), 3, {2}, scale);
    save_sample(checkpoints, 4, scale);
    expect_restored(checkpoints.restore(group), 4, {}, scale);
  };
  run_ranks(4, body, {.may_die = {0, 2, 3}});
}

COLLECTIVES_TEST(Losses, BeyondBearingLeaveTheSurvivorsAbleToSave, 4) {
  GroupCoordinator world = init();
  Checkpointer checkpoints(world);
  save_sample(checkpoints, 1);
  const std::optional<GroupCoordinator> group = world.split_group({{0, 3}});
  if (!group) return;
  expect_error(ErrorCode::unavailable,
               "version 1: it could bear the loss of 1 of world ranks 0-3, but has lost 2 (world ranks 1, 2)",
               [&] { checkpoints.restore(*group); });
  EXPECT_FALSE(checkpoints.survives({}));
  save_sample(checkpoints, 2);
  expect_restored(checkpoints.restore(*group), 2, {});
}

/// A Checkpointer's inside, so that a test can reach its shards, and stage what a failure leaves.
struct OpenManager : detail::CheckpointManager {
  using CheckpointManager::CheckpointManager;
  void save(std::uint64_t version, const std::vector<NamedBuffer>& state) {
    CheckpointManager::save(version, state, {}, Return::when_saved);
  }
  void flip(int world_rank, int position) {
    if (my_rank() == world_rank) store().stored()->shard(position).back() ^= std::byte{1};
  }
  /// Saves as if the last step had failed on this rank: with the new share offered, or not even that.
  void save_unconfirmed(std::uint64_t version, bool offered) {
    const detail::Share old = *store().stored();
    save_sample(*this, version);
    const detail::Share next = *store().stored();
    store().offer(old);
    store().adopt(old.id);
    if (offered) store().offer(next);
  }
};

COLLECTIVES_TEST(Corruption, IsMendedAtEveryPositionOfEveryRank, 4) {
  GroupCoordinator world = init();
  OpenManager manager(world, {.ranks = 2});
  save_sample(manager, 1);
  const std::optional<GroupCoordinator> group = world.split_group({{0, 1, 3}});
  if (!group) return;
  // With a rank lost too, a shard that stayed corrupt would fail a later round.
  for (const int rank : group->ranks()) {
    for (int position = 0; position < 4; ++position) {
      manager.flip(rank, position);
      expect_restored(manager.restore(*group, {}), 1, at_heir(0, {2}));
    }
  }
}

COLLECTIVES_TEST(Corruption, CountsAsALoss, 3) {
  GroupCoordinator world = init();
  Checkpointer checkpoints(world);
  save_sample(checkpoints, 1);
  if (my_rank() == 0) {
    *static_cast<std::uint8_t*>(const_cast<void*>(checkpoints.own_state()->at("bytes").data())) ^= 1;
    expect_error(ErrorCode::unavailable, "version 1 is corrupt", [&] { checkpoints.own_state(); });
  }
  if (const std::optional<GroupCoordinator> group = world.split_group({{0, 1}})) {
    expect_error(ErrorCode::unavailable, "counting corrupt shards on world rank 0",
                 [&] { checkpoints.restore(*group); });
  }
  expect_restored(checkpoints.restore(world), 1, {});
}

COLLECTIVES_TEST(Corruption, ThatNoShardShowsIsFoundInWhatIsRebuilt, 3) {
  GroupCoordinator world = init();
  OpenManager manager(world, {});
  save_sample(manager, 1);
  detail::Share share = *manager.store().stored();
  share.shard(2).front() ^= std::byte{1};
  share.checksums[2] = detail::add_to_checksum(0, share.shard(2));
  manager.store().offer(share);
  manager.store().adopt(share.id);
  if (const std::optional<GroupCoordinator> group = world.split_group({{0, 1}})) {
    expect_error(ErrorCode::unavailable, "world rank 2 does not match", [&] { manager.restore(*group, {}); });
  }
}

COLLECTIVES_TEST(Agreement, TakesTheNewestVersionThatAllHave, 3) {
  GroupCoordinator world = init();
  OpenManager manager(world, {});
  EXPECT_FALSE(manager.restore(world, {}).has_value());
  save_sample(manager, 1);

  manager.save_unconfirmed(2, my_rank() != 1);
  expect_restored(manager.restore(world, {}), 1, {});

  if (my_rank() == 2) {
    save_sample(manager, 3);
  } else {
    manager.save_unconfirmed(3, true);
  }
  expect_restored(manager.restore(world, {}), 3, {});

  manager.save_unconfirmed(4, true);
  for (int position = 0; position < 3; ++position)
    manager.store().offered()->shard(position).back() ^= std::byte{1};
  expect_restored(manager.restore(world, {}), 3, {});

  // Only the rank that is lost knew that the save had succeeded.
  manager.save_unconfirmed(5, true);
  if (const std::optional<GroupCoordinator> group = world.split_group({{1, 2}})) {
    expect_restored(manager.restore(*group, {}), 5, at_heir(1, {0}));
  }
}

TEST(Agreement, FindsNothingAfterADeathInTheFirstSave) {
  const auto body = [] {
    GroupCoordinator group = init();
    Checkpointer checkpoints(group);
    if (my_rank() == 1) (void)std::raise(SIGKILL);
    error_of(ErrorCode::peer_lost, [&] { save_sample(checkpoints, 1); });
    group = group.shrink();
    EXPECT_FALSE(checkpoints.restore(group).has_value() || checkpoints.own_state().has_value());
    save_sample(checkpoints, 1);
    expect_restored(checkpoints.restore(group), 1, {});
  };
  run_ranks(3, body, {.may_die = {1}});
}

}  // namespace
}  // namespace collectives::checkpoint::test
