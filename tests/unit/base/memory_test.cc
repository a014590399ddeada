#include "base/memory.h"

#include <gtest/gtest.h>

#include <vector>

namespace collectives::detail {
namespace {

TEST(CopyBytes, IsRightAtEveryDistanceWithinAPage) {
  std::vector<std::uint8_t> before(4 * 4096);
  for (std::size_t at = 0; at < before.size(); ++at) before[at] = at % 251;
  int avoided = 0;
  for (std::size_t to = 2 * 4096 - 40; to < 2 * 4096 + 70; ++to) {
    const std::size_t bytes = 2000 + to % 113;
    std::vector memory = before;
    std::vector expected = before;
    std::copy_n(before.begin(), bytes, &expected[to]);
    const MutableBytes all = std::as_writable_bytes(std::span(memory));
    copy_bytes(&all[to], all.first(bytes));
    EXPECT_TRUE(memory == expected) << to;
    avoided += slows_string_move(&all[to], all.data()) ? 1 : 0;
  }
  EXPECT_EQ(avoided, 31);
}

}  // namespace
}  // namespace collectives::detail
