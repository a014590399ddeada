// Which cache lines and pages the ranks of a large host share.
#include <collectives/testing.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <numeric>
#include <random>
#include <set>

#include "channels/shm/rounds.h"
#include "groups/group.h"

namespace collectives::detail {
namespace {

/// The most ranks whose sets have a number in common.
int most_sharers(Communicator& group, const std::set<std::int64_t>& own) {
  std::vector<std::int64_t> padded(own.begin(), own.end());
  EXPECT_LE(padded.size(), 200);
  padded.resize(200, -1);
  std::vector<std::int64_t> all(padded.size() * group.size());
  group.all_gather(padded, all);
  std::map<std::int64_t, int> sharers;
  int most = 0;
  for (const std::int64_t number : all) most = std::max(most, number < 0 ? 0 : ++sharers[number]);
  return most;
}

COLLECTIVES_TEST(LargeHost, FewRanksPollOrWriteAnyCacheLineAndEachWritesItsOwnPages, 64) {
  GroupCoordinator world = init({.device = Device::cpu()});
  Group& group = Access::cpu_group_of(world);
  std::vector<int> all(world.size());
  std::iota(all.begin(), all.end(), 0);
  std::optional<Segment> segment;
  group.perform(forming, world.timeout(),
                [&](Watch& watch) { segment.emplace(Roster(all, world.rank()), watch); });
  world.barrier();
  const auto offset = [&](const void* address) {
    return static_cast<const std::byte*>(address) - reinterpret_cast<const std::byte*>(&segment->signals(0));
  };
  const long page = ::sysconf(_SC_PAGESIZE);
  for (const std::uint64_t round : {0, 1}) {
    // Nobody has polled yet, so its owner has placed it.
    std::byte* const header = segment->slot(world.rank(), round);
    unsigned char is_resident = 0;
    ASSERT_EQ(::mincore(header - offset(header) % page, 1, &is_resident), 0);
    EXPECT_EQ(is_resident & 1, 1);
  }
  world.barrier();

  Rounds rounds(*segment, group.team());
  std::set<std::int64_t> polled;
  std::set<std::int64_t> written;
  std::set<std::int64_t> own_pages;
  const auto line = [&](const void* address) { return offset(address) / static_cast<long>(cache_line); };
  for (int round = 0; round < 4; ++round) {
    const std::byte* const slot = rounds.next_slot();
    for (const std::byte* end : {slot, slot + shm_chunk_bytes(world.size())})
      own_pages.insert(offset(end) / page);
    group.perform(forming, world.timeout(), [&](Watch& watch) { rounds.run(watch); });
    written.insert(line(&rounds.doorbell_of(world.rank())));
    for (const Rounds::Source source : rounds.sources()) {
      polled.insert(line(&rounds.flag_of(source)));
      written.insert(
          {line(&rounds.doorbell_of(source.rank)), line(&rounds.flag_of({world.rank(), source.step}))});
      own_pages.insert(offset(&rounds.flag_of({world.rank(), source.step})) / page);
    }
  }
  const int pollers = most_sharers(world, polled);
  const int writers = most_sharers(world, written);
  EXPECT_EQ(pollers, 7);
  // A doorbell is written by its owner, and by those of its 14 listeners that fall asleep.
  EXPECT_EQ(writers, 15);
  EXPECT_EQ(most_sharers(world, own_pages), 1);
  if (world.is_first_rank()) fmt::print("At most {} ranks poll a line, and {} write one\n", pollers, writers);
}

TEST(Handover, CopiesExactlyItsBytesEitherWayAndSpoilsOnlyThose) {
  const auto handover = std::make_unique<Handover>();
  std::mt19937 random(3);
  std::vector<std::byte> source(4 * least_bytes_through_memory);
  std::ranges::generate(source, [&] { return static_cast<std::byte>(random() | 1); });
  for (int trial = 0; trial < 300; ++trial) {
    const Bytes from = Bytes(source).subspan(random() % 100, random() % (3 * least_bytes_through_memory));
    std::vector memory(source.size(), std::byte{2});
    std::vector expected = memory;
    const std::size_t at = random() % 200;
    std::ranges::copy(from, &expected[at]);
    handover->send_through_memory(trial % 2 == 0);
    handover->write(&memory[at], from);
    ASSERT_TRUE(memory == expected) << trial;
    handover->give_back({&memory[at], from.size()});
    std::ranges::copy(from, &memory[at]);
    ASSERT_TRUE(memory == expected) << trial;
  }
}

}  // namespace
}  // namespace collectives::detail
