#include "algorithms/algorithms.h"

namespace collectives::detail::algorithms {
namespace {

/// The blocks of an all-gather, by the ranks that own them.
struct OwnedBlocks {
  std::span<const MutableBytes> of(RankRange range) const {
    return blocks.first(owners.start(range.end())).subspan(owners.start(range.first));
  }
  void send(int peer, RankRange range) const {
    if (peer != no_rank) for_each_run(of(range), [&](Bytes run) { peers.send(peer, run); });
  }
  void receive(int peer, RankRange range) const {
    for_each_run(of(range), [&](MutableBytes run) { peers.receive(peer, run); });
  }

  const Peers& peers;
  std::span<const MutableBytes> blocks;
  BlockOwners owners;
};

/// Each of a ring's many rounds takes as long as the largest block, so all must be large and of like size.
bool suits_ring(const Peers& peers, const OwnedBlocks& blocks) {
  if (peers.all().is_clique()) return false;
  std::size_t least = SIZE_MAX;
  std::size_t most = 0;
  for (int rank = 0; rank < peers.size() && least >= segment_bytes; ++rank) {
    std::size_t bytes = 0;
    for (const MutableBytes& block : blocks.of({rank, 1})) bytes += block.size();
    least = std::min(least, bytes);
    most = std::max(most, bytes);
  }
  return least >= segment_bytes && most <= 2 * least;
}

void all_gather_on_ring(const Peers& peers, const OwnedBlocks& blocks) {
  for (int step = 0; step + 1 < peers.size(); ++step) {
    blocks.send(peers.around(1), {peers.around(-step), 1});
    blocks.receive(peers.around(-1), {peers.around(-step - 1), 1});
    peers.await_all();
  }
}

void all_gather_by_doubling(const Peers& peers, const OwnedBlocks& blocks) {
  peers.for_each_other(peers.clique(), [&](int peer) {
    blocks.send(peer, {peers.rank(), 1});
    blocks.receive(peer, {peer, 1});
  });
  peers.await_all();
  for (const TreeLevel& level : peers.levels_above_clique()) {
    blocks.send(level.reader, level.own);
    blocks.send(level.second_reader, level.own);
    blocks.receive(level.source, level.other);
    peers.await_all();
  }
}

}  // namespace

void all_gather(const Peers& peers, std::span<const MutableBytes> blocks, BlockOwners owners) {
  const OwnedBlocks owned{peers, blocks, owners};
  if (suits_ring(peers, owned)) return all_gather_on_ring(peers, owned);
  all_gather_by_doubling(peers, owned);
}

}  // namespace collectives::detail::algorithms
