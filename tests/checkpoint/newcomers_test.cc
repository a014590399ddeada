// What newcomers get, and arrays under a new slicing.
#include <csignal>
#include <numeric>

#include "checkpoint/states.h"
#include "support/newcomers.h"

namespace collectives::checkpoint::test {
namespace {

using collectives::test::grown_to;
using collectives::test::with_newcomers_after;

/// The rank with that place dies once all have come.
void lose_place(GroupCoordinator& group, int place) {
  const bool is_victim = group.rank() == place;
  if (is_victim) group.barrier();
  if (is_victim) (void)std::raise(SIGKILL);
  group.barrier();
  group = group.repair();
}

TEST(Newcomers, GetTheirPredecessorsStatesAndMakeTheParityWhole) {
  const auto body = [] {
    GroupCoordinator group = init();
    Checkpointer checkpoints(group);
    const std::array places = {0, 2, 3};
    auto losses = static_cast<std::size_t>(std::ranges::max(group.ranks()) - 3);
    if (losses == 0) save_sample(checkpoints, 7, 300'000);
    // There is no other save, so each loss needs the parity that the last newcomer has rebuilt.
    for (;; lose_place(group, places.at(losses++))) {
      const Restored restored = checkpoints.restore(group).value();
      EXPECT_TRUE(Sample(group.rank(), 7, 300'000).is_in(restored.own));
      EXPECT_TRUE(restored.inherited.empty());
      EXPECT_TRUE(Sample(group.rank(), 7, 300'000).is_in(checkpoints.own_state().value()));
      EXPECT_EQ(checkpoints.bearable().ranks, 1);
      if (losses == places.size()) break;
    }
    checkpoints.save(8, Sample(group.rank(), 8).buffers());
    EXPECT_TRUE(Sample(group.rank(), 8).is_in(checkpoints.restore(group)->own));
  };
  run_ranks(7, body, with_newcomers_after(4, {.may_die = {0, 2, 3}}));
}

TEST(Newcomers, ThatCameInTwoRepairsAreRestoredAtOnce) {
  const auto body = [] {
    GroupCoordinator group = init();
    Checkpointer checkpoints(group, {.ranks = 2});
    if (!group.is_newcomer()) {
      save_sample(checkpoints, 3);
      lose_place(group, 3);
    }
    if (group.ranks()[0] == 0) lose_place(group, 0);
    EXPECT_TRUE(Sample(group.rank(), 3).is_in(checkpoints.restore(group)->own));
  };
  run_ranks(6, body, with_newcomers_after(4, {.may_die = {0, 3}}));
}

TEST(Newcomers, FollowTheirPredecessorWhereShrinkHasMovedIt) {
  const auto body = [] {
    GroupCoordinator group = init();
    Checkpointer checkpoints(group, {.ranks = 2});
    if (!group.is_newcomer()) {
      save_sample(checkpoints, 3);
      group.barrier();
      if (group.rank() == 2) (void)std::raise(SIGKILL);
      group = group.shrink();
      lose_place(group, 2);
    }
    const Restored restored = checkpoints.restore(group).value();
    EXPECT_TRUE(Sample(std::array{0, 1, 3}.at(group.rank()), 3).is_in(restored.own));
    EXPECT_EQ(restored.inherited.contains(2), group.rank() == 0);
  };
  run_ranks(5, body, with_newcomers_after(4, {.may_die = {2, 3}}));
}

TEST(Newcomers, ThatReplaceAWholeSubgroupAreToldThatItsCheckpointIsLost) {
  const auto body = [] {
    GroupCoordinator world = init();
    const auto own_pair = [&] { return *world.split_group({{0, 1}, {2, 3}}); };
    if (!world.is_newcomer()) {
      Checkpointer checkpoints(own_pair());
      save_sample(checkpoints, 1);
      lose_place(world, 3);
    }
    if (world.ranks()[2] == 2) lose_place(world, 2);
    const GroupCoordinator pair = own_pair();
    if (world.rank() < 2) return;
    Checkpointer checkpoints(pair);
    expect_error(ErrorCode::unavailable, "any checkpoint is lost", [&] { checkpoints.restore(pair); });
    EXPECT_FALSE(checkpoints.restore(pair).has_value());
  };
  run_ranks(6, body, with_newcomers_after(4, {.may_die = {2, 3}}));
}

/// Element i of the array is i.
std::vector<std::int64_t> slice_of(const GroupCoordinator& group, std::int64_t total) {
  const auto start = [&](std::int64_t rank) { return total * rank * rank / (group.size() * group.size()); };
  std::vector<std::int64_t> slice(static_cast<std::size_t>(start(group.rank() + 1) - start(group.rank())));
  std::iota(slice.begin(), slice.end(), start(group.rank()));
  return slice;
}

void expect_new_slice(Checkpointer& checkpoints, const GroupCoordinator& group, const Restored& restored,
                      std::int64_t total) {
  const std::vector<std::int64_t> expected = slice_of(group, total);
  std::vector<std::int64_t> slice(expected.size(), -1);
  checkpoints.restore_slice(restored, std::to_string(total), expected.empty() ? 0 : expected[0], slice);
  EXPECT_TRUE(slice == expected) << total;
}

TEST(Slices, ComeBackUnderANewSlicingAfterGrowAndAfterShrink) {
  const auto body = [] {
    GroupCoordinator group = init();
    Checkpointer checkpoints(group);
    const auto save = [&](std::uint64_t version) {
      checkpoints.save(version, {{"2", slice_of(group, 2)}, {"500001", slice_of(group, 500'001)}});
    };
    if (!group.is_newcomer()) save(1);
    const bool is_new = group.is_newcomer();
    group = grown_to(4, group);
    Restored restored = checkpoints.restore(group).value();
    EXPECT_EQ(restored.own.version(), 1U);
    EXPECT_EQ(restored.own.buffers().empty(), is_new);
    for (const int total : {2, 500'001}) expect_new_slice(checkpoints, group, restored, total);

    save(2);
    group.barrier();
    if (group.rank() == 1) (void)std::raise(SIGKILL);
    group = group.shrink();
    restored = checkpoints.restore(group, [](int) { return 2; }).value();
    for (const int total : {2, 500'001}) expect_new_slice(checkpoints, group, restored, total);
  };
  run_ranks(4, body, with_newcomers_after(3, {.may_die = {1}}));
}

COLLECTIVES_TEST(Slices, ThatDoNotFitAreRefusedOnAllRanks, 2) {
  GroupCoordinator world = init();
  Checkpointer checkpoints(world);
  checkpoints.reserve({{"8", slice_of(world, 8)}});
  checkpoints.save_in_background(1, {{"8", slice_of(world, 8)}});
  checkpoints.wait();
  const Restored restored = checkpoints.restore(world).value();
  std::vector<std::int64_t> four(4);
  std::vector<float> floats(4);
  const auto restore = [&](std::string_view name, std::size_t offset, Buffer out) {
    return [&, name, offset, out] { checkpoints.restore_slice(restored, name, offset, out); };
  };
  const bool is_odd = my_rank() == 1;
  expect_error(ErrorCode::invalid_argument, "rank 1 asks for int64 x 4 from element 5",
               restore("8", is_odd ? 5 : 0, four));
  expect_error(ErrorCode::invalid_argument, "rank 0 asks", restore("8", SIZE_MAX, four));
  expect_error(ErrorCode::invalid_argument, "asks for float32",
               restore("8", 0, is_odd ? Buffer(floats) : Buffer(four)));
  expect_error(ErrorCode::invalid_argument, "is null",
               restore("8", 0, is_odd ? Buffer(nullptr, 4, DataType::int64) : Buffer(four)));
  expect_error(ErrorCode::invalid_argument, "no rank saved", restore("9", 0, four));
  expect_error(ErrorCode::contract_violation, "disagree", restore(is_odd ? "9" : "8", 0, four));
  expect_new_slice(checkpoints, world, restored, 8);
}

}  // namespace
}  // namespace collectives::checkpoint::test
