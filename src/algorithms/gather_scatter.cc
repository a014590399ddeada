// Each range of the tree has a head, which speaks for it to the head of the range above. The root heads the
// whole group. A range's blocks travel as one stream in rank order, which a head relays a segment at a time.
#include <ranges>

#include "algorithms/algorithms.h"
#include "algorithms/shares.h"

namespace collectives::detail::algorithms {
namespace {

/// A rank's part in the tree that hangs from `root`. Intervals are bytes of the root's buffer.
class Subtree {
 public:
  Subtree(const Peers& peers, int root, BlockOwners owners, std::size_t own_bytes)
      : peers_(peers),
        owners_(owners),
        block_bytes_(own_bytes / (owners.start(peers.rank() + 1) - owners.start(peers.rank()))),
        headed_(peers.all()) {
    int head = root;
    for (const TreeLevel& level : peers.levels_above_clique() | std::views::reverse) {
      if (head == peers.rank()) return;
      if (level.other.contains(head)) parent_ = std::exchange(head, level.range.source_for(head));
      headed_ = level.own;
    }
    if (head == peers.rank()) return;
    parent_ = head;
    headed_ = {peers.rank(), 1};
  }

  /// no_rank at the root.
  int parent() const noexcept { return parent_; }
  bool has_children() const noexcept { return headed_.size > 1; }
  Interval own() const noexcept { return bytes_of({peers_.rank(), 1}); }
  /// This rank's blocks and those of all ranks below it.
  Interval whole() const noexcept { return bytes_of(headed_); }

  /// Calls `visit(child, interval)` with the part of `window` that goes through each child.
  template <class Visit>
  void for_each_child(const Interval& window, Visit visit) const {
    for (const TreeLevel& level : peers_.levels_above_clique() | std::views::reverse) {
      if (level.range.size <= headed_.size) visit(level.source, bytes_of(level.other).overlap(window));
    }
    peers_.for_each_other(peers_.clique(),
                          [&](int peer) { visit(peer, bytes_of({peer, 1}).overlap(window)); });
  }

 private:
  Interval bytes_of(RankRange range) const noexcept {
    return {owners_.start(range.first) * block_bytes_, owners_.start(range.end()) * block_bytes_};
  }

  const Peers& peers_;
  BlockOwners owners_;
  std::size_t block_bytes_;
  RankRange headed_;
  int parent_ = no_rank;
};

/// Calls `relay(window, memory)` for each segment of the stream. `relay` waits once, and may then note sends
/// from `memory`, which is not used again until the next call has waited for them.
template <class Relay>
void relay_segments(const Peers& peers, const Interval& stream, Relay relay) {
  const TemporaryBuffer buffers(std::min(stream.size(), 2 * segment_bytes));
  for (std::size_t done = 0; done < stream.size(); done += segment_bytes) {
    const Interval window = stream.overlap({stream.begin + done, stream.begin + done + segment_bytes});
    relay(window, Elements<std::byte>{buffers.data() + done % (2 * segment_bytes), 1, window.begin});
  }
  peers.await_all();
}

}  // namespace

void gather(const Peers& peers, Bytes mine, MutableBytes all, int root, BlockOwners owners) {
  const Subtree tree(peers, root, owners, mine.size());
  const auto collect = [&](const Interval& window, const Elements<std::byte>& memory) {
    tree.for_each_child(window, [&](int child, const Interval& part) { peers.receive(child, memory[part]); });
    peers.await_all();
    const Interval own = tree.own().overlap(window);
    copy_bytes(memory[own].data(), Elements<const std::byte>{mine.data(), 1, tree.own().begin}[own]);
    peers.send(tree.parent(), memory[window]);
  };
  if (peers.rank() == root) return collect(tree.whole(), {all.data(), 1});
  if (tree.has_children()) return relay_segments(peers, tree.whole(), collect);
  peers.send(tree.parent(), mine);
  peers.await_all();
}

void scatter(const Peers& peers, Bytes all, MutableBytes mine, int root, BlockOwners owners) {
  const Subtree tree(peers, root, owners, mine.size());
  const auto hand_out = [&](const Interval& window, const auto& memory) {
    tree.for_each_child(window, [&](int child, const Interval& part) { peers.send(child, memory[part]); });
    const Interval own = tree.own().overlap(window);
    copy_bytes(Elements<std::byte>{mine.data(), 1, tree.own().begin}[own].data(), memory[own]);
  };
  if (peers.rank() == root) {
    hand_out(tree.whole(), Elements<const std::byte>{all.data(), 1});
  } else if (!tree.has_children()) {
    peers.receive(tree.parent(), mine);
  } else {
    return relay_segments(peers, tree.whole(),
                          [&](const Interval& window, const Elements<std::byte>& memory) {
                            peers.receive(tree.parent(), memory[window]);
                            peers.await_all();
                            hand_out(window, memory);
                          });
  }
  peers.await_all();
}

}  // namespace collectives::detail::algorithms
