// What moves, and how: memory from allocate_shared(), and how traffic grows with the number of ranks.
#include <collectives/testing.h>
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <bit>
#include <csignal>
#include <numeric>
#include <thread>

#include "algorithms/tuning.h"

namespace collectives {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct Layout {
  const char* name;
  const char* backend;
  /// Zero for one host.
  int ranks_per_host;
};

constexpr Layout shm{"shm", "shm", 0};
constexpr Layout tcp{"tcp", "tcp", 0};
constexpr Layout two_level{"shm+tcp", "auto", 2};

testing::RankOptions on(const Layout& layout) {
  return {.timeout = std::chrono::seconds(240), .environment = [layout](int rank) {
            const int host = layout.ranks_per_host == 0 ? 0 : rank / layout.ranks_per_host;
            return std::map<std::string, std::string>{{"COLLECTIVES_CPU_BACKEND", layout.backend},
                                                      {"COLLECTIVES_DEVICE_BACKEND", layout.backend},
                                                      {"COLLECTIVES_HOST_ID", std::to_string(host)}};
          }};
}

/// The most that any rank moved during `call`.
Traffic traffic_of(Communicator& group, const std::function<void()>& call) {
  using Counts = std::array<std::uint64_t, sizeof(Traffic) / sizeof(std::uint64_t)>;
  const auto before = std::bit_cast<Counts>(group.traffic());
  call();
  auto most = std::bit_cast<Counts>(group.traffic());
  std::ranges::transform(most, before, most.begin(), std::minus());
  group.all_reduce(most, ReduceOp::max);
  return std::bit_cast<Traffic>(most);
}

void check_scaling(const Layout& layout, int ranks) {
  const auto body = [&] {
    GroupCoordinator world = init({.device = Device::cpu()});
    ASSERT_EQ(world.cpu_group().backend_name(), layout.name);
    constexpr double bytes = 1 << 20;
    std::vector<float> data(static_cast<std::size_t>(bytes) / sizeof(float), 1);
    const Traffic large = traffic_of(world, [&] { world.all_reduce(data); });
    ASSERT_EQ(std::ranges::count(data, static_cast<float>(ranks)), std::ssize(data));
    const Traffic small = traffic_of(world, [&] { world.all_reduce(std::span(data).first(2)); });

    const int hosts = &layout == &shm ? 1 : ranks / std::max(layout.ranks_per_host, 1);
    EXPECT_EQ(small.network_rounds, std::bit_width(static_cast<unsigned>(hosts - 1)));
    EXPECT_NEAR(large.network_bytes / bytes, 2.0 * (hosts - 1) / hosts, 0.01);
    EXPECT_LE(large.shared_bytes_read / bytes, 2.0);
    EXPECT_LE(large.shared_bytes_written / bytes, 1.01);
    if (world.is_first_rank()) {
      fmt::print("{}, {} ranks: {:.2f} read from shared memory, {:.2f} sent, {} rounds for 8 bytes\n",
                 layout.name, ranks, large.shared_bytes_read / bytes, large.network_bytes / bytes,
                 small.network_rounds);
    }
  };
  testing::run_ranks(ranks, body, on(layout));
}

class Scaling : public ::testing::TestWithParam<int> {};

TEST_P(Scaling, OnSharedMemory) { check_scaling(shm, GetParam()); }
TEST_P(Scaling, OnTheNetwork) { check_scaling(tcp, GetParam()); }
TEST_P(Scaling, OnTwoLevels) { check_scaling(two_level, GetParam()); }

INSTANTIATE_TEST_SUITE_P(Ranks, Scaling, ::testing::Values(4, 16, 64));

/// Odd, and several chunks long.
constexpr std::size_t block = 70'001;

std::int32_t value_at(int rank, std::size_t index) {
  return static_cast<std::int32_t>(index % 1009) * 7 + rank;
}

/// Runs each pattern with `in` as its input, and returns the most that one of them wrote to shared slots.
std::uint64_t check_collectives(Communicator& group, std::span<std::int32_t> in) {
  const auto ranks = static_cast<std::size_t>(group.size());
  const std::size_t mine = block * static_cast<std::size_t>(group.rank());
  const auto sum_at = [&](std::size_t index) {
    return value_at(0, index) * group.size() + group.size() * (group.size() - 1) / 2;
  };
  std::vector<std::int32_t> storage(in.size());
  const std::span out(storage);
  const auto check = [&](const char* name, std::span<std::int32_t> result, const auto& expected,
                         const auto& call) {
    for (std::size_t index = 0; index < in.size(); ++index) in[index] = value_at(group.rank(), index);
    std::ranges::fill(out, -1);
    const std::uint64_t written = traffic_of(group, call).shared_bytes_written;
    std::size_t wrong = 0;
    for (std::size_t index = 0; index < result.size(); ++index)
      wrong += result[index] != expected(index) ? 1 : 0;
    EXPECT_EQ(wrong, 0) << name;
    return written;
  };
  const auto from_block = [](std::size_t offset) {
    return [offset](std::size_t index) {
      return value_at(static_cast<int>(index / block), offset + index % block);
    };
  };
  const int root = group.size() - 1;
  const bool at_root = group.rank() == root;
  // A reduction's results, one share for each rank, still go through the slots.
  return std::max({
      check("all_reduce", out, sum_at, [&] { group.all_reduce(in, out); }) - in.size_bytes() / ranks / 2,
      check("in place", in, sum_at, [&] { group.all_reduce(in); }) - in.size_bytes() / ranks / 2,
      check("reduce", out.first(at_root ? in.size() : 0), sum_at, [&] { group.reduce(in, out, root); }) -
          in.size_bytes() / ranks / 2,
      check(
          "reduce_scatter", in.subspan(mine, block), [&](std::size_t index) { return sum_at(mine + index); },
          [&] { group.reduce_scatter(in, in.subspan(mine, block)); }),
      check(
          "broadcast", in, [&](std::size_t index) { return value_at(root, index); },
          [&] { group.broadcast(in, root); }),
      check("all_gather", out, from_block(0), [&] { group.all_gather(in.first(block), out); }),
      check("gather", out.first(at_root ? in.size() : 0), from_block(0),
            [&] { group.gather(in.first(block), out, root); }),
      check(
          "scatter", out.first(block), [&](std::size_t index) { return value_at(root, mine + index); },
          [&] { group.scatter(in, out.first(block), root); }),
      check("all_to_all", out, from_block(mine), [&] { group.all_to_all(in, out); }),
  });
}

/// Ranks dealt to 7 hosts in turn. With so many, every call but all_to_all goes through the hosts' leaders,
/// and they do not all talk to each other.
testing::RankOptions on_seven_hosts() {
  testing::RankOptions options = on(two_level);
  options.environment = [environment = options.environment](int rank) {
    auto variables = environment(rank);
    variables["COLLECTIVES_HOST_ID"] = std::to_string(rank % 7);
    return variables;
  };
  return options;
}

TEST(ManyHosts, CarryEveryCollective) {
  const auto body = [] {
    GroupCoordinator world = init({.device = Device::cpu()});
    std::vector<std::int32_t> in(block * static_cast<std::size_t>(world.size()));
    check_collectives(world, in);
  };
  // The root is the last rank: its host's leader in the first job, and not in the second.
  testing::run_ranks(detail::most_direct_gather_ranks + 1, body, on(two_level));
  testing::run_ranks(detail::most_direct_gather_ranks + 1, body, on_seven_hosts());
}

TEST(ManyHosts, NameTheRankWhoseCountsDiffer) {
  const auto body = [] {
    GroupCoordinator world = init({.device = Device::cpu()});
    std::vector<std::size_t> counts(static_cast<std::size_t>(world.size()), 2);
    if (world.rank() == 8) counts[0] = 3;
    const std::vector<float> in(2);
    std::vector<float> out(std::reduce(counts.begin(), counts.end()));
    try {
      world.all_gather_v(in, out, counts);
      FAIL() << "the counts differ";
    } catch (const Error& error) {
      EXPECT_THAT(error.culprits(), ElementsAre(8));
      EXPECT_THAT(error.what(), HasSubstr("the ranks disagree on the counts"));
    }
  };
  testing::run_ranks(10, body, on_seven_hosts());
}

/// At a different offset on each rank.
std::span<std::int32_t> allocate_blocks(Communicator& group, SharedMemory& memory) {
  const auto offset = static_cast<std::size_t>(group.rank());
  memory =
      group.allocate_shared((block * static_cast<std::size_t>(group.size()) + offset) * sizeof(std::int32_t));
  return memory.as<std::int32_t>().subspan(offset);
}

TEST(SharedMemory, IsReadWhereItLies) {
  for (const int ranks : {2, 3, 5}) {
    testing::run_ranks(ranks, [] {
      GroupCoordinator world = init({.device = Device::cpu()});
      SharedMemory memory;
      const std::span<std::int32_t> in = allocate_blocks(world, memory);
      EXPECT_EQ(std::ranges::count(in, 0), std::ssize(in));
      EXPECT_LT(check_collectives(world, in), block * sizeof(std::int32_t));
    });
  }
}

TEST(SharedMemory, ReducesInPlaceWhatIsTooLargeForTheCache) {
  for (const int ranks : {2, 3}) {
    testing::run_ranks(ranks, [ranks] {
      GroupCoordinator world = init({.device = Device::cpu()});
      const SharedMemory memory = world.allocate_shared(detail::past_cache_bytes(ranks) / 2 + 1000);
      const std::span data = memory.as<std::int32_t>().subspan(world.rank(), memory.size_bytes() / 4 - 3);
      for (std::size_t index = 0; index < data.size(); ++index) data[index] = value_at(world.rank(), index);
      world.all_reduce(data);
      std::size_t wrong = 0;
      for (std::size_t index = 0; index < data.size(); ++index)
        wrong += data[index] != value_at(0, index) * ranks + ranks * (ranks - 1) / 2 ? 1 : 0;
      EXPECT_EQ(wrong, 0);
    });
  }
}

TEST(SharedMemory, WorksOnEveryBackend) {
  const auto body = [] {
    GroupCoordinator world = init({.device = Device::cpu()});
    SharedMemory memory;
    check_collectives(world, allocate_blocks(world, memory));
  };
  testing::run_ranks(1, body, on(shm));
  testing::run_ranks(3, body, on(tcp));
  testing::run_ranks(5, body, on(two_level));
}

COLLECTIVES_TEST(SharedMemory, MixesWithOrdinaryMemoryAndDroppedRegions, 3) {
  GroupCoordinator world = init({.device = Device::cpu()});
  SharedMemory first;
  SharedMemory second;
  const std::span<std::int32_t> in_first = allocate_blocks(world, first);
  const std::span<std::int32_t> in_second = allocate_blocks(world, second);
  std::vector<std::int32_t> ordinary(in_first.size());
  check_collectives(world, world.rank() == 1 ? std::span(ordinary) : in_first);
  check_collectives(world, world.rank() == 1 ? in_second : in_first);
  if (world.rank() == 1) first = {};
  check_collectives(world, world.rank() == 1 ? in_second : in_first);
}

COLLECTIVES_TEST(SharedMemory, OutlivesItsGroupAndMayBeEmpty, 2) {
  SharedMemory memory;
  {
    GroupCoordinator world = init({.device = Device::cpu()});
    EXPECT_EQ(world.allocate_shared(0).size_bytes(), 0);
    memory = world.allocate_shared(8);
    memory.as<float>()[1] = 1;
    world.all_reduce(memory.as<float>());
  }
  EXPECT_THAT(memory.as<float>(), ElementsAre(0, 2));
}

COLLECTIVES_TEST(SharedMemory, IsACheckedCollective, 3) {
  GroupCoordinator world = init({.device = Device::cpu()});
  EXPECT_THAT([&] { world.allocate_shared(SIZE_MAX); },
              ::testing::ThrowsMessage<Error>(HasSubstr("at most")));
  try {
    if (world.rank() == 2) {
      world.barrier();
    } else {
      world.allocate_shared(8);
    }
    FAIL() << "the calls differ";
  } catch (const Error& error) {
    EXPECT_THAT(error.culprits(), ElementsAre(2));
    EXPECT_THAT(error.what(), HasSubstr("allocate_shared()"));
  }
}

// Rank 1 is stopped over and over until rank 0 times out and scribbles on its input, which rank 1 may then
// be in the middle of reading. It must never return that.
COLLECTIVES_TEST(SharedMemory, AReaderThatWakesAfterItsOwnerGaveUpGetsAnError, 2) {
  GroupCoordinator world = init({.device = Device::cpu()});
  const SharedMemory memory = world.allocate_shared(32 << 20);
  const std::span<std::uint8_t> data = memory.as<std::uint8_t>();
  std::array pid{static_cast<std::int32_t>(getpid())};
  world.broadcast(pid, 1);
  std::ranges::fill(data, 1);
  world.barrier();
  std::jthread stopper;
  if (world.rank() == 0) {
    stopper = std::jthread([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      kill(pid[0], SIGSTOP);
    });
  }
  try {
    while (true) {
      world.broadcast(data, 0, {.timeout = std::chrono::seconds(world.rank() == 0 ? 1 : 60)});
      ASSERT_EQ(data.back(), 1);
    }
  } catch (const Error& error) {
    EXPECT_THAT(error.culprits(), Each(1));
  }
  if (world.rank() == 0) {
    stopper.join();
    std::ranges::fill(data, 2);
    kill(pid[0], SIGCONT);
  }
}

}  // namespace
}  // namespace collectives
