#include <algorithm>
#include <random>
#include <thread>

#include "groups/support.h"
#include "support/spy_backend.h"

namespace collectives::test {
namespace {

using namespace std::chrono_literals;

class Split : public OnBackend {};
INSTANTIATE_TEST_SUITE_P(On, Split, every_backend(), backend_of);

void expect_ones_sum_to_the_size(GroupCoordinator& group) {
  for (ProcessGroup* part : {&group.device_group(), &group.cpu_group()}) {
    std::vector<float> ones(16UL * 16, 1.0F);
    part->all_reduce(ones);
    EXPECT_THAT(ones, Each(static_cast<float>(group.size())));
  }
}

TEST_P(Split, OneListOfBothRanks) {
  on_ranks(2, [](GroupCoordinator& world) {
    GroupCoordinator child = child_of(world, {{0, 1}});
    EXPECT_EQ(child.size(), 2);
    expect_ones_sum_to_the_size(child);
  });
}

TEST_P(Split, TwoPairs) {
  on_ranks(4, [](GroupCoordinator& world) {
    GroupCoordinator child = child_of(world, {{0, 1}, {2, 3}});
    const int first = world.rank() / 2 * 2;
    for (const ProcessGroup* part : {&child.device_group(), &child.cpu_group()}) {
      EXPECT_EQ(part->size(), 2);
      EXPECT_EQ(part->rank(), world.rank() % 2);
      EXPECT_THAT(part->ranks(), ElementsAre(first, first + 1));
    }
    expect_ones_sum_to_the_size(child);
  });
}

TEST_P(Split, EveryRankMakesTwoBackendSplitsWithTheSameArguments) {
  std::vector<std::string> splits;
  on_ranks(4, [&](GroupCoordinator& world) {
    note_splits(world, splits);

    EXPECT_THROW(world.split_group({{world.rank()}}), Error);
    EXPECT_THROW(world.split_group({{0, 4}}), Error);
    EXPECT_EQ(splits.size(), 0U) << "a refused split touches no backend";

    child_of(world, world.rank() == 1 ? Lists{{2, 3}, {0, 1}} : Lists{{0, 1}, {2, 3}});
    ASSERT_EQ(splits.size(), 2U);
    EXPECT_THAT(world.all_gather_bytes(splits[0]), Each("device {0, 1} {2, 3}"));
    EXPECT_THAT(world.all_gather_bytes(splits[1]), Each("cpu {0, 1} {2, 3}"));

    world.split_group({{1, 2}});
    EXPECT_EQ(splits.size(), 4U) << "a rank in no list takes part too";
  });
}

TEST_P(Split, ThePositionInTheListIsTheRank) {
  on_ranks(4, [](GroupCoordinator& world) {
    GroupCoordinator child = child_of(world, {{3, 2, 1, 0}});
    EXPECT_THAT(child.ranks(), ElementsAre(3, 2, 1, 0));
    expect_working(child);
    EXPECT_EQ(child.rank(), 3 - world.rank());
    EXPECT_EQ(child.local_rank(), world.local_rank());
    EXPECT_EQ(child.is_first_rank(), world.rank() == 3);
    EXPECT_EQ(child.is_last_rank(), world.rank() == 0);
    const std::vector sent{world.rank()};
    std::vector received{-1};
    child.exchange({Transfer::send(sent, child.next_rank()), Transfer::recv(received, child.prev_rank())});
    EXPECT_EQ(received[0], (world.rank() + 1) % 4);
  });
}

TEST_P(Split, ARankInNoListGoesOnWithTheParent) {
  on_ranks(3, [](GroupCoordinator& world) {
    for (const std::vector<int>& list : Lists{{0, 1}, {2, 1}, {2}}) {
      auto child = world.split_group({list});
      EXPECT_EQ(child.has_value(), std::ranges::count(list, world.rank()) == 1);
      world.barrier();
      if (child) expect_working(*child);
    }
  });
}

TEST_P(Split, RandomListsNestToAnyDepth) {
  on_ranks(6, [](GroupCoordinator& world) {
    for (unsigned seed = 1; seed <= 3; ++seed) {
      std::mt19937 random(seed);
      std::vector<GroupCoordinator> line{world};
      for (int depth = 0; depth < 5; ++depth) {
        GroupCoordinator parent = line.back();
        std::vector<int> order(parent.ranks().size());
        std::iota(order.begin(), order.end(), 0);
        std::ranges::shuffle(order, random);
        Lists lists(1);
        for (const int rank : order) {
          if (!lists.back().empty() && random() % 5 == 0) lists.emplace_back();
          lists.back().push_back(rank);
        }
        line.push_back(child_of(parent, lists));
        std::vector<int> expected;
        for (const std::vector<int>& list : lists) {
          if (std::ranges::count(list, parent.rank()) == 0) continue;
          for (const int rank : list) expected.push_back(parent.ranks()[rank]);
        }
        EXPECT_EQ(line.back().ranks(), expected) << "seed " << seed << ", depth " << depth;
      }
      for (GroupCoordinator& group : line) expect_working(group);
    }
  });
}

/// All ranks get one error, word for word, and the parent goes on.
Error expect_refusal(GroupCoordinator& parent, const Lists& lists, const GroupOptions& options,
                     ErrorCode code, const std::string& text) {
  Error error = expect_error(code, text, [&] { parent.split_group(lists, options); });
  EXPECT_THAT(parent.all_gather_bytes(error.what()), Each(error.what()));
  expect_working(parent);
  return error;
}

TEST_P(Split, InvalidArgumentsGiveAllTheSameError) {
  on_ranks(3, [](GroupCoordinator& world) {
    const std::vector<std::pair<Lists, std::string>> cases = {
        {{}, "no lists"},
        {{{0, 1}, {}}, "is empty"},
        {{{0, 1}, {1, 2}}, "rank 1 is in both {0, 1} and {1, 2}"},
        {{{0, 1}, {0, 1}}, "must not overlap"},
        {{{0, 2, 0}}, "rank 0 is in {0, 2, 0} twice"},
        {{{0, 3}}, "is 3, but must be from 0 to 2"},
        {{{0}, {-1}}, "is -1, but must be from 0 to 2"},
        {{{INT_MAX, INT_MIN}}, "must be from 0 to 2"}};
    for (const auto& [lists, text] : cases)
      expect_refusal(world, lists, {}, ErrorCode::invalid_argument, text);
    expect_refusal(world, {{0, 1}}, {.timeout = 0ms}, ErrorCode::invalid_argument, "must be positive");
    GroupCoordinator child = child_of(world, {{2, 1, 0}});
    expect_working(child);
  });
}

TEST_P(Split, RanksThatDisagreeAreShownWhoPassedWhat) {
  on_ranks(4, [](GroupCoordinator& world) {
    const Lists own_list = world.rank() < 2 ? Lists{{0, 1}} : Lists{{2, 3}};
    const Error tie = expect_refusal(world, own_list, {}, violation, "ranks 0, 1: split_group({{0, 1}})");
    EXPECT_THAT(tie.what(), HasSubstr("ranks 2, 3: split_group({{2, 3}})"));
    EXPECT_THAT(tie.culprits(), ElementsAre());

    GroupCoordinator reversed = child_of(world, {{3, 2, 1, 0}});
    const bool odd_one = world.rank() == 2;
    const Lists pairs = {{0, 1}, {2, 3}};
    for (const Lists& other : std::vector<Lists>{{{0, 1}, {3, 2}}, {{0, 1, 2, 3}}, {{0, 9}}, {}}) {
      const Error error =
          expect_refusal(reversed, odd_one ? other : pairs, {}, violation, "rank 1 (world rank 2");
      EXPECT_THAT(error.culprits(), ElementsAre(2));
    }
    const std::vector<std::pair<GroupOptions, std::string>> options = {
        {{.name = "tp"}, "name \"tp\""},
        {{.cpu_backend = BackendKind::tcp}, "cpu_backend tcp"},
        {{.device_backend = BackendKind::nccl}, "device_backend nccl"},
        {{.timeout = 5s}, "timeout 5000 ms"},
        {{.timeout = -1s}, "timeout -1000 ms"},
        {{.device = Device::cpu()}, "device cpu"}};
    for (const auto& [other, text] : options) {
      const Error error = expect_refusal(world, pairs, odd_one ? other : GroupOptions(), violation, text);
      EXPECT_THAT(error.culprits(), ElementsAre(2));
    }
  });
}

TEST_P(Split, AChildHasBackendsOfItsOwn) {
  on_ranks(4, [](GroupCoordinator& world) {
    GroupCoordinator child =
        child_of(world, {{0, 2}, {1, 3}},
                 {.name = "tp", .cpu_backend = BackendKind::tcp, .device_backend = BackendKind::shm});
    GroupCoordinator heir = child_of(child, {{1, 0}});
    EXPECT_EQ(child.name(), "tp");
    for (GroupCoordinator* group : {&child, &heir}) {
      EXPECT_EQ(group->cpu_group().backend_name(), "tcp");
      EXPECT_EQ(group->device_group().backend_name(), "shm");
      expect_working(*group);
    }
    expect_refusal(world, {{0, 1}}, {.cpu_backend = BackendKind::nccl}, ErrorCode::unavailable, "nccl");
    expect_refusal(world, {{0, 1}}, {.device_backend = BackendKind::nccl}, ErrorCode::unavailable, "nccl");
  });
}

class SplitAcrossHosts : public OnBackend {};
INSTANTIATE_TEST_SUITE_P(On, SplitAcrossHosts, ::testing::Values("auto"), backend_of);

TEST_P(SplitAcrossHosts, EachChildGetsTheBackendThatFitsIt) {
  on_ranks(4, [](GroupCoordinator& world) {
    EXPECT_EQ(world.cpu_group().backend_name(), "shm+tcp");
    EXPECT_EQ(child_of(world, {{0, 2}, {1, 3}}).cpu_group().backend_name(), "shm");
    EXPECT_EQ(child_of(world, {{0, 1}, {2, 3}}).cpu_group().backend_name(), "tcp");
    EXPECT_EQ(child_of(world, {{0, 1, 2}, {3}}).cpu_group().backend_name(),
              world.rank() == 3 ? "shm" : "shm+tcp");
    // Also for rank 3, whose own list could have it, and rank 2, which is in none.
    expect_refusal(world, {{0, 1}, {3}}, {.cpu_backend = BackendKind::shm}, ErrorCode::unavailable,
                   "share no memory");
  });
}

TEST_P(Split, AChildsFailureLeavesItsParentAndSiblingWorking) {
  on_ranks(4, [](GroupCoordinator& world) {
    GroupCoordinator child = child_of(world, {{0, 1}, {2, 3}});
    world.barrier();
    if (world.rank() == 0) child.abort();
    if (world.rank() < 2) expect_error(ErrorCode::aborted, "abort", [&] { child.barrier(); });
    expect_working(world);
    if (world.rank() >= 2) expect_working(child);
  });
}

TEST_P(Split, SiblingsAndGroupsOnDifferentThreadsDoNotMix) {
  on_ranks(4, [](GroupCoordinator& world) {
    const GroupCoordinator rows = child_of(world, {{0, 1}, {2, 3}});
    const GroupCoordinator same_rows = child_of(world, {{0, 1}, {2, 3}});
    const GroupCoordinator columns = child_of(world, {{0, 2}, {1, 3}});
    // The calls have one signature in all groups, so only the data can tell them apart.
    const auto work = [](Communicator group, int salt) {
      for (int round = 0; round < 30; ++round) {
        const auto value_of = [&](int rank) { return (1 << group.ranks()[rank]) + 16 * (salt + 8 * round); };
        const std::vector mine(round % 10 == 0 ? 50'000 : 3, value_of(group.rank()));
        std::vector<int> got(mine.size());
        int sum = 0;
        for (int rank = 0; rank < group.size(); ++rank) sum += value_of(rank);
        group.all_reduce(mine, got);
        ASSERT_EQ(got, std::vector(got.size(), sum));
        const int other = group.rank() ^ 1;
        group.exchange({Transfer::send(mine, other), Transfer::recv(got, other)});
        ASSERT_EQ(got, std::vector(got.size(), value_of(other)));
      }
    };
    std::vector<std::jthread> threads;
    for (const Communicator& group :
         std::vector<Communicator>{rows, same_rows, columns, world.cpu_group(), world.device_group()}) {
      threads.emplace_back(work, group, static_cast<int>(threads.size()));
    }
  });
}

}  // namespace
}  // namespace collectives::test
