#include <ranges>

#include "algorithms/algorithms.h"
#include "algorithms/shares.h"

namespace collectives::detail::algorithms {
namespace {

// In these `data` is the message as this rank holds it, and `out` is the same memory, or empty at the root.

/// The root gives each other rank a share to pass on, so it sends the message only once.
void broadcast_in_clique(const Peers& peers, Bytes data, MutableBytes out, int root) {
  const Shares shares(data.size(), 1);
  const auto share_of = [&](auto bytes, int rank) {
    const Interval share = shares.at((rank + peers.size() - root - 1) % peers.size(), peers.size() - 1);
    return bytes.subspan(share.begin, share.size());
  };
  if (peers.rank() == root) {
    peers.for_each_other(peers.all(), [&](int peer) { peers.send(peer, share_of(data, peer)); });
    return peers.await_all();
  }
  peers.receive(root, share_of(out, peers.rank()));
  peers.await_all();
  if (peers.size() == 2) return;
  peers.for_each_other(peers.all(), [&](int peer) {
    if (peer == root) return;
    peers.send(peer, share_of(data, peers.rank()));
    peers.receive(peer, share_of(out, peer));
  });
  peers.await_all();
}

/// Scatters the message up the tree, and gathers it down again to the ranks that lack a part of it.
void broadcast_on_tree(const Peers& peers, Bytes data, MutableBytes out, int root) {
  const Shares shares(data.size(), 1);
  const Elements<const std::byte> held{data.data(), 1};
  const Elements<std::byte> wanted{out.data(), 1};
  const RankRange clique = peers.clique();
  const Interval own = shares.of(peers.rank(), clique);

  if (peers.rank() == root) {
    peers.for_each_other(clique, [&](int peer) { peers.send(peer, held[shares.of(peer, clique)]); });
  } else if (clique.contains(root)) {
    peers.receive(root, wanted[own]);
  }
  if (clique.contains(root)) peers.await_all();
  for (const TreeLevel& level : peers.levels_above_clique()) {
    if (!level.range.contains(root)) continue;
    for (const Shares::Trade& trade : shares.trades(level)) {
      if (level.own.contains(root)) peers.send(trade.peer, held[trade.theirs]);
      if (level.other.contains(root)) peers.receive(trade.peer, wanted[trade.ours]);
    }
    peers.await_all();
  }

  for (const TreeLevel& level : peers.levels_above_clique() | std::views::reverse) {
    for (const Shares::Trade& trade : shares.trades(level)) {
      if (!level.other.contains(root)) peers.send(trade.peer, held[trade.ours]);
      if (!level.own.contains(root)) peers.receive(trade.peer, wanted[trade.theirs]);
    }
    peers.await_all();
  }
  peers.for_each_other(clique, [&](int peer) {
    if (peer != root) peers.send(peer, held[own]);
    if (peers.rank() != root) peers.receive(peer, wanted[shares.of(peer, clique)]);
  });
  peers.await_all();
}

/// A rank passes one segment on while it receives the next.
void broadcast_on_ring(const Peers& peers, Bytes data, MutableBytes out, int root) {
  const int next = peers.around(1) == root ? no_rank : peers.around(1);
  for (std::size_t offset = 0; offset < data.size(); offset += segment_bytes) {
    peers.receive(peers.around(-1), slice(out, offset, segment_bytes));
    peers.await_all();
    peers.send(next, slice(data, offset, segment_bytes));
  }
  peers.await_all();
}

}  // namespace

void broadcast(const Peers& peers, Bytes in, MutableBytes out, int root) {
  const Bytes data = peers.rank() == root ? in : out;
  if (peers.all().is_clique()) return broadcast_in_clique(peers, data, out, root);
  if (data.size() < ring_broadcast_bytes(peers.size())) return broadcast_on_tree(peers, data, out, root);
  broadcast_on_ring(peers, data, out, root);
}

}  // namespace collectives::detail::algorithms
