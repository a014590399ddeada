// What a save costs, how it ends when it cannot finish, and what it refuses.
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>

#include "checkpoint/states.h"
#include "checkpoint/storage.h"
#include "support/captured_log.h"

namespace collectives::checkpoint::test {
namespace {

double mib_in(const char* path, std::string_view field) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(field)) return std::stod(line.substr(field.size())) / 1024;
  }
  throw std::runtime_error(std::string(path) + " lacks " + std::string(field));
}

/// Without the pages that the system is free to take.
double mib_held() {
  return mib_in("/proc/self/smaps_rollup", "Anonymous:") - mib_in("/proc/self/smaps_rollup", "LazyFree:");
}

COLLECTIVES_TEST(Saving, KeepsToItsMemoryAndReusesIt, 4) {
  constexpr double largest = 48;
  constexpr double constant = 12;
  GroupCoordinator world = init();
  Checkpointer checkpoints(world);
  checkpoints.save(0, {});
  const std::array<double, 4> sizes = {largest, 0, 5, 0};
  const Data state(static_cast<std::size_t>(sizes[my_rank()]) << 20, 1);
  const double held_before = mib_held();
  const double resident_before = mib_in("/proc/self/status", "VmRSS:");
  // Its own state and a third of the largest, which is at most largest x 4 / 3.
  const double stored = sizes[my_rank()] + largest / 3;
  std::vector<const void*> addresses;
  for (std::uint64_t version = 1; version <= 4; ++version) {
    checkpoints.save_in_background(version, {{"state", state}});
    checkpoints.wait();
    EXPECT_NEAR(mib_held() - held_before, stored, constant) << "version " << version;
    addresses.push_back(checkpoints.own_state()->at("state").data());
  }
  EXPECT_LE(mib_in("/proc/self/status", "VmHWM:") - resident_before, 2 * (stored + constant));
  EXPECT_TRUE(state.empty() || (addresses[2] == addresses[0] && addresses[3] == addresses[1]));

  checkpoints.save(5, {});
  EXPECT_LE(mib_held() - held_before, constant);
}

// An equal address does not show this, since a fresh mapping often gets that of the last.
TEST(Saving, UsesTheSamePagesForAStateOfAboutTheSameSize) {
  detail::Storage storage;
  storage.prepare(3 << 20);
  storage.bytes()[0] = std::byte{1};
  storage.prepare((3 << 20) + 64);
  EXPECT_TRUE(storage.bytes()[0] == std::byte{1});
}

COLLECTIVES_TEST(Saving, LeavesAStateThatIsHeldAlone, 2) {
  Checkpointer checkpoints(init());
  save_sample(checkpoints, 1, 2'000'000);
  const SavedState held = *checkpoints.own_state();
  for (std::uint64_t version = 2; version <= 4; ++version) save_sample(checkpoints, version, 2'000'000);
  EXPECT_TRUE(Sample(my_rank(), 1, 2'000'000).is_in(held));
}

COLLECTIVES_TEST(Saving, GoesOnBehindTheCallersOwnCalls, 3) {
  GroupCoordinator world = init();
  Checkpointer checkpoints(world);
  save_sample(checkpoints, 1);
  Sample sample(my_rank(), 2);
  // The others have returned, and changed their state, before rank 2 begins.
  if (my_rank() == 2) world.barrier();
  checkpoints.save_in_background(2, sample.buffers());
  std::ranges::fill(sample.bytes, 0);
  if (my_rank() != 2) {
    EXPECT_TRUE(Sample(my_rank(), 1).is_in(*checkpoints.own_state()));
    world.barrier();
  }
  checkpoints.wait();
  if (const std::optional<GroupCoordinator> group = world.split_group({{1, 2}})) {
    expect_restored(checkpoints.restore(*group), 2, at_heir(1, {0}));
  }
}

/// Version 1 is stored, and version 2 waits for ever for rank 2.
struct Stuck {
  Stuck() {
    save_sample(*checkpoints, 1);
    if (my_rank() != 2) checkpoints->save_in_background(2, Sample(my_rank(), 2).buffers());
    group.barrier();
  }

  /// Although the ranks have begun different numbers of saves, the next is one that all can restore.
  void recover(const GroupCoordinator& survivors) {
    expect_restored(checkpoints->restore(survivors), 1, {});
    save_sample(*checkpoints, 2);
    expect_restored(checkpoints->restore(survivors), 2, {});
  }

  GroupCoordinator group = init({.timeout = no_timeout});
  std::optional<Checkpointer> checkpoints{std::in_place, group};
};

TEST(StuckSave, ReportsADeathUntilTheRestore) {
  const auto body = [] {
    Stuck stuck;
    if (my_rank() == 2) (void)std::raise(SIGKILL);
    expect_error(ErrorCode::peer_lost, "world rank 2", [&] { stuck.checkpoints->wait(); });
    expect_error(ErrorCode::peer_lost, "world rank 2", [&] { save_sample(*stuck.checkpoints, 3); });
    expect_restored(stuck.checkpoints->restore(stuck.group.shrink()), 1, at_heir(0, {2}));
    stuck.checkpoints->wait();
    save_sample(*stuck.checkpoints, 2);
  };
  run_ranks(3, body, {.may_die = {2}});
}

COLLECTIVES_TEST(StuckSave, EndsWhenARankShrinks, 3) {
  Stuck stuck;
  if (my_rank() == 0) expect_error(ErrorCode::aborted, "called shrink()", [&] { stuck.checkpoints->wait(); });
  stuck.recover(stuck.group.shrink());
}

COLLECTIVES_TEST(StuckSave, EndsInARollback, 3) {
  Stuck stuck;
  stuck.recover(stuck.group);
}

COLLECTIVES_TEST(StuckSave, EndsWhenItsObjectIsDropped, 3) {
  Stuck stuck;
  if (my_rank() == 0) {
    const collectives::test::CapturedLog log;
    stuck.checkpoints.reset();
    EXPECT_NE(log.text().find("the last save failed"), std::string::npos);
  }
  if (my_rank() == 1) expect_error(ErrorCode::peer_lost, "world rank 0", [&] { stuck.checkpoints->wait(); });
  stuck.group.barrier();
}

COLLECTIVES_TEST(StuckSave, DoesNotHoldUpAForkedChild, 3) {
  Stuck stuck;
  const pid_t child = ::fork();
  if (child == 0) {
    error_of(ErrorCode::invalid_argument, [&] { stuck.checkpoints->wait(); });
    stuck.checkpoints.reset();
    ::_exit(::testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  if (my_rank() == 2) save_sample(*stuck.checkpoints, 2);
  stuck.checkpoints->wait();
}

COLLECTIVES_TEST(CheckpointArguments, AreRefusedByNameAndHarmNothing, 3) {
  const auto refused = [](std::string_view part, const std::function<void()>& call) {
    expect_error(ErrorCode::invalid_argument, part, call);
  };
  GroupCoordinator world = init();
  refused("can bear only {.ranks = 2, .hosts = 0}",
          [&] { const Checkpointer made(world, {.ranks = INT32_MAX}); });
  refused("can bear only", [&] { const Checkpointer made(world, {.hosts = 1}); });
  refused("negative", [&] { const Checkpointer made(world, {.ranks = -1}); });

  Checkpointer checkpoints(world);
  std::vector<float> four(4);
  const auto save = [&](const ConstBuffer& first, const char* name, const ConstBuffer& second) {
    return [&checkpoints, first, name, second] { checkpoints.save(1, {{"a", first}, {name, second}}); };
  };
  const auto on_gpu = [&](int index) {
    return ConstBuffer(four.data(), 4, DataType::float32, Device::cuda(index));
  };
  refused("two buffers are called \"a\"", save(four, "a", four));
  refused("\"b\" has 3 elements, but is null", save(four, "b", {nullptr, 3, DataType::int8}));
  refused("at most", save(four, "b", {four.data(), SIZE_MAX / 2, DataType::int64}));
  refused("no DataType", save(four, "b", {four.data(), 1, static_cast<DataType>(99)}));
  refused("\"b\" is on cuda:1", save(on_gpu(0), "b", on_gpu(1)));
  save(four, "b", four)();

  const SavedState state = *checkpoints.own_state();
  refused("is called \"c\"", [&] { state.at("c"); });
  refused("saved as float32 x 4", [&] { state.copy_to("a", std::span(four).first(3)); });
  refused("to int32 x 4", [&] { state.copy_to("a", {four.data(), 4, DataType::int32}); });

  const std::optional<GroupCoordinator> group = world.split_group({{0, 1}});
  if (!group) return;
  refused("heir of world rank 2 is 2", [&] { checkpoints.restore(*group, [](int) { return 2; }); });
  for (const char* part : {"restoring a checkpoint: the ranks disagree", "world rank 2 to rank 1"}) {
    expect_error(ErrorCode::contract_violation, part,
                 [&] { checkpoints.restore(*group, [](int) { return my_rank(); }); });
  }
  expect_error(ErrorCode::system, "undecided", [&] {
    checkpoints.restore(*group,
                        [](int) { return my_rank() == 0 ? 0 : throw std::runtime_error("undecided"); });
  });
  EXPECT_TRUE(checkpoints.restore(*group)->inherited.contains(2) == (my_rank() == 0));
}

COLLECTIVES_TEST(CheckpointArguments, MustAgree, 3) {
  GroupCoordinator world = init();
  Checkpointer checkpoints(world);
  save_sample(checkpoints, 1);
  expect_error(ErrorCode::contract_violation, "save version 3",
               [&] { save_sample(checkpoints, my_rank() == 1 ? 3 : 2); });
  expect_restored(checkpoints.restore(world), 1, {});

  Checkpointer other(world, {.ranks = my_rank() == 0 ? 2 : 1});
  expect_error(ErrorCode::contract_violation, ".ranks = 2", [&] { save_sample(other, 1); });
  expect_error(ErrorCode::contract_violation, "no checkpoint in common",
               [&] { (my_rank() == 0 ? other : checkpoints).restore(world); });
  expect_restored(checkpoints.restore(world), 1, {});
}

class StateInPlace : public OnPlace {};

TEST_P(StateInPlace, IsSavedAfterItsStreamAndCopiedBack) {
  constexpr std::size_t size = 1'500'001;
  run_ranks(
      3,
      [this] {
        GroupCoordinator world = init();
        Checkpointer checkpoints(world);
        const Data on_cpu = random_data(my_rank() + 10, 77);
        for (std::uint64_t version = 1; version <= 4; ++version) {
          const std::vector<NamedBuffer> state = {{"there", upload(random_data(version + my_rank(), size))},
                                                  {"here", on_cpu}};
          if (version % 2 == 0) {
            checkpoints.save(version, state, stream());
          } else {
            checkpoints.save_in_background(version, state, stream());
          }
        }
        const std::optional<GroupCoordinator> group = world.split_group({{0, 1}});
        if (!group) return;
        Restored restored = *checkpoints.restore(*group);
        restored.inherited.emplace(my_rank(), restored.own);
        EXPECT_TRUE(restored.inherited.contains(2) == (my_rank() == 0));
        for (const auto& [rank, state] : restored.inherited) {
          const Buffer there = upload(Data(size));
          const Buffer here = upload(Data(77));
          state.copy_to("there", there, stream());
          state.copy_to("here", here, stream());
          EXPECT_TRUE(download(there) == random_data(4 + rank, size) &&
                      download(here) == random_data(rank + 10, 77))
              << rank;
        }
      },
      {.environment = [](int) { return std::map<std::string, std::string>{{"NCCL_SOCKET_IFNAME", "lo"}}; }});
}

COLLECTIVES_ON_EVERY_PLACE(StateInPlace);

}  // namespace
}  // namespace collectives::checkpoint::test
