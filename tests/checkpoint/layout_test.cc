#include "checkpoint/layout.h"

#include <bit>
#include <numeric>

#include "checkpoint/place.h"

namespace collectives::checkpoint::test {
namespace {

using detail::CodeLayout;
using detail::ParityGroup;

CodeLayout lay_out(const std::vector<int>& hosts, Losses wanted) {
  std::vector<int> ranks(hosts.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return {ranks, hosts, wanted};
}

std::vector<int> even_hosts(int hosts, int ranks_on_each) {
  std::vector<int> of(static_cast<std::size_t>(hosts) * ranks_on_each);
  for (int rank = 0; rank < std::ssize(of); ++rank) of[rank] = rank / ranks_on_each;
  return of;
}

/// The most of the `units` that can go, whichever they are, found by trying all.
int most_bearable(const CodeLayout& layout, const std::vector<int>& unit_of, int units) {
  int most = units;
  for (unsigned lost = 0; lost < 1U << units; ++lost) {
    std::vector<int> present = layout.world_ranks();
    std::erase_if(present, [&](int rank) { return (lost >> unit_of[rank] & 1) != 0; });
    if (!layout.is_whole_with(present)) most = std::min(most, std::popcount(lost) - 1);
  }
  return most;
}

TEST(CodeLayout, BearsWhatItSaysAndWhatWasAskedIfAnyCan) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 200; ++trial) {
    const int ranks = static_cast<int>(1 + random() % 8);
    const int host_count = static_cast<int>(1 + random() % ranks);
    std::vector<int> hosts(static_cast<std::size_t>(ranks));
    for (int rank = 0; rank < ranks; ++rank)
      hosts[rank] = rank < host_count ? rank : static_cast<int>(random() % host_count);
    std::ranges::shuffle(hosts, random);
    const Losses wanted{static_cast<int>(random() % 4), static_cast<int>(random() % 3)};
    const CodeLayout layout = lay_out(hosts, wanted);
    const Losses said = layout.bearable_with(layout.world_ranks());
    ASSERT_TRUE(said == (Losses{most_bearable(layout, layout.world_ranks(), ranks),
                                most_bearable(layout, hosts, host_count)}))
        << trial;
    ASSERT_TRUE(said.ranks >= std::min(wanted.ranks, ranks - 1) &&
                said.hosts >= std::min(wanted.hosts, host_count - 1))
        << trial;
  }
}

/// "4 x 3+1" for four parity groups of 3 data shards and 1 parity shard.
std::string shapes_of(const CodeLayout& layout) {
  std::map<std::pair<int, int>, int> counts;
  for (const ParityGroup& parity_group : layout.parity_groups())
    ++counts[{parity_group.data_shards(), parity_group.parity_shards}];
  std::string text;
  for (const auto& [shape, count] : counts) {
    text += (text.empty() ? "" : ", ") + std::to_string(count) + " x " + std::to_string(shape.first) + "+" +
            std::to_string(shape.second);
  }
  return text;
}

TEST(CodeLayout, TakesTheLeastMemory) {
  EXPECT_EQ(shapes_of(lay_out(even_hosts(4, 8), {2, 0})), "1 x 30+2");
  EXPECT_EQ(shapes_of(lay_out(even_hosts(4, 8), {1, 1})), "8 x 3+1");
  EXPECT_EQ(shapes_of(lay_out(even_hosts(4, 8), {2, 1})), "4 x 6+2");
  EXPECT_EQ(shapes_of(lay_out({0, 0, 0, 1, 2, 2}, {1, 1})), "3 x 1+1");
  EXPECT_EQ(shapes_of(lay_out({0, 0, 0, 1}, {1, 1})), "1 x 1+3");
}

TEST(CodeLayout, PartsGroupsBeyondTheCodesLimit) {
  EXPECT_EQ(shapes_of(lay_out(even_hosts(256, 1), {2, 0})), "1 x 254+2");
  EXPECT_EQ(shapes_of(lay_out(even_hosts(257, 1), {2, 0})), "1 x 126+2, 1 x 127+2");
  EXPECT_EQ(shapes_of(lay_out(even_hosts(512, 8), {1, 1})), "16 x 255+1");
  // Its ranks fall in different parity groups, so a host is borne unasked.
  const CodeLayout layout = lay_out(even_hosts(128, 8), {2, 0});
  EXPECT_TRUE(layout.bearable_with(layout.world_ranks()) == (Losses{2, 1}));
}

}  // namespace
}  // namespace collectives::checkpoint::test
