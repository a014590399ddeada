#include <gtest/gtest.h>

#include <random>
#include <set>

#include "base/errors.h"
#include "control/failure.h"
#include "control/frame.h"
#include "control/topology.h"
#include "fuzz/mutate.h"

namespace collectives::detail {
namespace {

TEST(Topology, HasLogarithmicLinksAndATreeAmongThem) {
  EXPECT_EQ(link_distances(1024), (std::vector{1, 2, 4, 16, 64, 256}));
  const std::vector distances = link_distances(16384);
  EXPECT_EQ(distances.size(), 8U);
  for (int rank = 1; rank < 16384; ++rank) {
    ASSERT_EQ(std::ranges::count(distances, rank - parent_in_tree(rank)), 1);
    int depth = 0;
    for (int above = rank; above != 0; above = parent_in_tree(above)) ++depth;
    ASSERT_LE(depth, 21);
  }
}

TEST(ControlFrames, ReachOnlyTheirRecipients) {
  const std::string bytes =
      make_control_frame({.origin = 3, .route = Route::flood}, "body", std::vector{0, 9, 16}, 17);
  EXPECT_FALSE(ControlFrame::parse(std::string_view(bytes).substr(0, bytes.size() - 1), 17));
  const ControlFrame frame = ControlFrame::parse(bytes, 17).value();
  EXPECT_EQ(frame.body, "body");
  for (int rank = 0; rank < 17; ++rank) EXPECT_EQ(frame.is_for(rank), rank == 0 || rank == 9 || rank == 16);
}

TEST(ControlFuzz, AFrameOrAFailureIsRefusedOrNamesOnlyRanksOfTheWorld) {
  constexpr int size = 17;
  const std::string failure = encode_failure({ErrorCode::timeout, {1, 16}, "why"});
  const std::array samples = {
      make_control_frame({.origin = 3, .route = Route::flood}, failure, std::vector{0, 9}, size),
      make_control_frame({.origin = 3, .number = 5, .route = Route::back}, failure),
      make_control_frame({.team = 1, .topic = 2, .kind = MessageKind::broken_link, .route = Route::flood},
                         failure)};
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 20'000; ++round) {
    const std::string bytes = mutate(samples[round % samples.size()], random);
    try {
      const auto frame = ControlFrame::parse(bytes, size);
      if (!frame) continue;
      const FrameHeader& header = frame->header;
      ASSERT_TRUE(header.origin >= 0 && header.origin < size && frame->bytes.size() <= bytes.size());
      ASSERT_TRUE(header.route != Route::back || header.number < size);
      ASSERT_TRUE(header.kind != MessageKind::broken_link || std::max(header.team, header.topic) < size);
      std::ignore = frame->is_for(size - 1);
      for (const int culprit : decode_failure(frame->body, size).culprits)
        ASSERT_TRUE(culprit >= 0 && culprit < size);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
  EXPECT_LT(refused, 19'000);
}

}  // namespace
}  // namespace collectives::detail
