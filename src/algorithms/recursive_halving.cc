// Large reductions among more than a clique. Going up the tree, a rank gives away all but its share at each
// level, so it sends the message less than once. The results come down the same way.
#include <ranges>

#include "algorithms/clique_reduction.h"
#include "algorithms/quantized_reduction.h"
#include "algorithms/shares.h"
#include "algorithms/staged_reduction.h"

namespace collectives::detail::algorithms {
namespace {

/// Reduces all ranks' copies of this rank's share of the whole group into `out`. `input_for(rank)` is this
/// rank's input for the share that `rank` has in their clique.
template <class InputFor>
void reduce_up(const Peers& peers, const StagedReduction& stages, const Shares& shares, InputFor input_for,
               std::byte* out) {
  const RankRange clique = peers.clique();
  const std::span levels = peers.levels_above_clique();
  const Bytes own = input_for(peers.rank());
  const std::size_t count = own.size() / stages.element_size();
  const std::size_t stride = round_up(count * stages.partial_size(), cache_line);
  // There is a slot for each rank of the clique. This rank's holds its partial results.
  const TemporaryBuffer slots(stride * static_cast<std::size_t>(clique.size));
  const auto slot = [&](int rank) {
    return slots.data() + stride * static_cast<std::size_t>(rank - clique.first);
  };

  std::array<const std::byte*, most_direct_ranks> inputs{};
  inputs[peers.rank() - clique.first] = own.data();
  peers.for_each_other(clique, [&](int peer) {
    peers.send(peer, input_for(peer));
    peers.receive(peer, {slot(peer), own.size()});
    inputs[peer - clique.first] = slot(peer);
  });
  peers.await_all();
  stages.combine({true, false}, std::span(inputs).first(clique.size), count, slot(peers.rank()));

  const std::size_t first = shares.of(peers.rank(), clique).begin;
  const Elements<std::byte> partials{slot(peers.rank()), stages.partial_size(), first};
  const Elements<std::byte> inbox{slot(clique.first + (peers.rank() == clique.first ? 1 : 0)),
                                  stages.partial_size(), first};
  for (const TreeLevel& level : levels) {
    for (const Shares::Trade& trade : shares.trades(level)) {
      peers.send(trade.peer, partials[trade.theirs]);
      peers.receive(trade.peer, inbox[trade.ours]);
    }
    peers.await_all();
    // Every operation gives the same bits with its two operands swapped.
    const Interval kept = shares.at(level.place, level.range.size);
    const bool is_last = &level == &levels.back();
    stages.combine({false, is_last},
                   std::array<const std::byte*, 2>{partials[kept].data(), inbox[kept].data()}, kept.size(),
                   is_last ? out : partials[kept].data());
  }
}

/// Collects the ranks' shares of `results` at the root, or at every rank. The last round is only noted.
void collect_down(const Peers& peers, const Shares& shares, const Elements<std::byte>& results, int root) {
  const auto is_wanted_in = [&](RankRange range) { return root == every_rank || range.contains(root); };
  for (const TreeLevel& level : peers.levels_above_clique() | std::views::reverse) {
    for (const Shares::Trade& trade : shares.trades(level)) {
      if (is_wanted_in(level.other)) peers.send(trade.peer, results[trade.ours]);
      if (is_wanted_in(level.own)) peers.receive(trade.peer, results[trade.theirs]);
    }
    if (!is_wanted_in(level.own)) return;
    peers.await_all();
  }
  const RankRange clique = peers.clique();
  peers.for_each_other(clique, [&](int peer) {
    if (is_wanted_in({peer, 1})) peers.send(peer, results[shares.of(peers.rank(), clique)]);
    if (is_wanted_in({peers.rank(), 1})) peers.receive(peer, results[shares.of(peer, clique)]);
  });
}

}  // namespace

// The last results of one chunk travel with the first inputs of the next.
void reduce(const Peers& peers, const Reduction& reduction, Bytes in, MutableBytes out, int root) {
  if (reduction.quantized && peers.size() > 1) return all_reduce_quantized(peers, reduction, in, out);
  if (peers.all().is_clique()) return reduce_in_clique(peers, reduction, in, out, root);
  const StagedReduction stages(reduction, peers.size());
  const std::size_t element = stages.element_size();
  const TemporaryBuffer relayed(out.empty() ? std::min(in.size(), reduce_chunk_bytes) : 0);
  for (std::size_t offset = 0; offset < in.size(); offset += reduce_chunk_bytes) {
    const Shares shares(slice(in, offset, reduce_chunk_bytes).size() / element, element);
    const Elements<const std::byte> inputs{&in[offset], element};
    const Elements<std::byte> results{out.empty() ? relayed.data() : &out[offset], element};
    reduce_up(
        peers, stages, shares, [&](int rank) { return inputs[shares.of(rank, peers.clique())]; },
        results[shares.of(peers.rank(), peers.all())].data());
    collect_down(peers, shares, results, root);
  }
  peers.await_all();
}

// A chunk takes a piece of every block. The pieces are first packed in the order of the line.
void reduce_scatter(const Peers& peers, const Reduction& reduction, std::span<const Bytes> blocks,
                    MutableBytes out) {
  if (peers.all().is_clique()) return reduce_scatter_in_clique(peers, reduction, blocks, out);
  const StagedReduction stages(reduction, peers.size());
  const std::size_t element = stages.element_size();
  const std::size_t step = piece_bytes(reduce_chunk_bytes, peers.size());
  const std::size_t longest = std::ranges::max(blocks, {}, &Bytes::size).size();
  const TemporaryBuffer packed(std::min(step, longest) * blocks.size());
  const Elements<const std::byte> inputs{packed.data(), element};
  std::vector<std::size_t> bounds(blocks.size() + 1);
  for (std::size_t offset = 0; offset < longest; offset += step) {
    for (int place = 0; place < peers.size(); ++place) {
      const Bytes piece = slice(blocks[peers.all().rank_at(place)], offset, step);
      copy_bytes(packed.data() + bounds[place] * element, piece);
      bounds[place + 1] = bounds[place] + piece.size() / element;
    }
    const Shares shares(bounds);
    reduce_up(
        peers, stages, shares, [&](int rank) { return inputs[shares.of(rank, peers.clique())]; },
        slice(out, offset, 0).data());
  }
}

}  // namespace collectives::detail::algorithms
