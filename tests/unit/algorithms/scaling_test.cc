// How a rank's peers, rounds and bytes grow with the number of ranks.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <bit>
#include <set>

#include "algorithms/algorithms.h"
#include "unit/algorithms/memory_network.h"

namespace collectives::test {
namespace {

/// The most of any rank.
struct Cost {
  std::size_t peers = 0;
  int rounds = 0;
  std::size_t sent = 0;
};

/// The cost of several steps, one after another.
Cost cost_of(const std::vector<const std::vector<RankCounts>*>& steps) {
  Cost most;
  for (std::size_t rank = 0; rank < steps[0]->size(); ++rank) {
    std::set<int> peers;
    Cost own;
    for (const std::vector<RankCounts>* step : steps) {
      const RankCounts& counts = (*step)[rank];
      own.rounds += counts.rounds;
      for (const auto& [peer, bytes] : counts.received) peers.insert(peer);
      for (const auto& [peer, bytes] : counts.sent) {
        peers.insert(peer);
        own.sent += bytes;
      }
    }
    most = {std::max(most.peers, peers.size()), std::max(most.rounds, own.rounds),
            std::max(most.sent, own.sent)};
  }
  return most;
}

int log2_of(int ranks) { return static_cast<int>(std::bit_width(static_cast<unsigned>(ranks - 1))); }

/// One peer for each level if all halves are equal, and otherwise at most two.
std::size_t most_peers(int ranks) {
  return std::has_single_bit(static_cast<unsigned>(ranks)) ? log2_of(ranks) + 1 : 2 * log2_of(ranks);
}

std::vector<RankCounts> count_small_all_reduce(int ranks) {
  return run_in_memory(ranks, [ranks](const detail::Peers& peers) {
    std::int64_t value = peers.rank();
    const auto bytes = std::as_writable_bytes(std::span(&value, 1));
    detail::algorithms::merge_and_reduce(peers, {}, {DataType::int64}, bytes, 0, bytes);
    EXPECT_EQ(value, std::int64_t{ranks} * (ranks - 1) / 2);
  });
}

void check_all_reduce(int ranks, std::size_t message_bytes, bool print) {
  SCOPED_TRACE(std::to_string(ranks) + " ranks");
  std::vector<std::byte> data(message_bytes);
  const std::vector first_step = count_small_all_reduce(ranks);
  const std::vector bulk = run_without_data(ranks, [&](const detail::Peers& peers) {
    detail::algorithms::reduce(peers, {DataType::float32}, data, data, detail::algorithms::every_rank);
  });
  const Cost small = cost_of({&first_step});
  // The first step of a large call sends 8 bytes less in each message.
  const Cost large = cost_of({&first_step, &bulk});
  const double sent = static_cast<double>(large.sent) / static_cast<double>(message_bytes);
  EXPECT_EQ(small.rounds, log2_of(ranks));
  EXPECT_LE(large.rounds, ranks <= 5 ? log2_of(ranks) + 2 : 3 * log2_of(ranks) - 2);
  EXPECT_LE(large.peers, most_peers(ranks));
  EXPECT_LE(sent, 2.1);
  if (!print) return;
  fmt::print(
      "{} ranks: 8 B takes {} peers and {} rounds; {} KiB takes {} peers and {} rounds, and a rank sends "
      "{:.3f} times that\n",
      ranks, small.peers, small.rounds, message_bytes / detail::kib, large.peers, large.rounds, sent);
}

TEST(AlgorithmCosts, AllReduceOnAnyNumberOfRanks) {
  for (int ranks = 2; ranks <= 70; ++ranks) check_all_reduce(ranks, 64 * detail::kib, false);
  for (const int ranks : {128, 256, 257, 1000, 1024, 1025}) check_all_reduce(ranks, 256 * detail::kib, true);
}

TEST(AlgorithmCosts, AllReduceOn16384Ranks) { check_all_reduce(16384, 256 * detail::kib, true); }

TEST(AlgorithmCosts, AllCallsButRingsAndAllToAllShareTheirPeers) {
  for (const int ranks : {7, 86, 256, 513}) {
    constexpr std::size_t block = 64;
    std::vector<std::byte> data(block * static_cast<std::size_t>(ranks));
    std::vector<detail::MutableBytes> blocks;
    for (std::size_t at = 0; at < data.size(); at += block)
      blocks.push_back(std::span(data).subspan(at, block));
    const std::vector<detail::Bytes> inputs(blocks.begin(), blocks.end());
    const std::vector first_step = count_small_all_reduce(ranks);
    const std::vector bulk = run_without_data(ranks, [&](const detail::Peers& peers) {
      const detail::MutableBytes own = blocks[peers.rank()];
      detail::algorithms::reduce_scatter(peers, {}, inputs, own);
      detail::algorithms::all_gather(peers, blocks);
      for (const int root : {0, ranks / 3, ranks - 1}) {
        const detail::MutableBytes at_root = peers.rank() == root ? data : detail::MutableBytes();
        detail::algorithms::reduce(peers, {}, data, at_root, root);
        detail::algorithms::broadcast(peers, at_root, at_root.empty() ? data : detail::MutableBytes(), root);
        detail::algorithms::gather(peers, own, at_root, root);
        detail::algorithms::scatter(peers, at_root, own, root);
      }
    });
    const Cost all = cost_of({&first_step, &bulk});
    EXPECT_LE(all.peers, most_peers(ranks));
    fmt::print("{} ranks: {} peers in all\n", ranks, all.peers);
  }
}

TEST(AlgorithmCosts, RingsSendEachByteOnceToOnePeer) {
  constexpr int ranks = 13;
  std::vector<std::byte> data(detail::ring_broadcast_bytes(ranks));
  const std::size_t block = data.size() / ranks;
  std::vector<detail::MutableBytes> blocks;
  for (std::size_t at = 0; at < data.size(); at += block)
    blocks.push_back(std::span(data).subspan(at, block));
  const std::vector counts = run_without_data(ranks, [&](const detail::Peers& peers) {
    const detail::MutableBytes all = data;
    detail::algorithms::broadcast(peers, all.first(peers.rank() == 4 ? all.size() : 0),
                                  all.first(peers.rank() == 4 ? 0 : all.size()), 4);
    detail::algorithms::all_gather(peers, blocks);
  });
  EXPECT_EQ(cost_of({&counts}).peers, 2);
  EXPECT_EQ(cost_of({&counts}).sent, 2 * data.size() - block);
}

}  // namespace
}  // namespace collectives::test
