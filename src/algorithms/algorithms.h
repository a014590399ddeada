// Collectives over an Exchange. Each picks its algorithm from the sizes and the number of ranks alone, and
// has finished all that it noted when it returns.
//
// Every reduction combines in the order of rank_tree.h, whatever its size: a clique's inputs from first to
// last, and above that the results of the two halves.
#pragma once

#include "algorithms/peers.h"
#include "algorithms/reduce/reduce.h"
#include "algorithms/temporary_buffer.h"
#include "call/op.h"

namespace collectives::detail::algorithms {

// The first step of every call, by recursive doubling. It merges all ranks' signatures, and is safe whatever
// the ranks pass within the inline limits of tuning.h. An input travels with the signature, and is dropped
// where signatures differ.

/// One signature that stands for two. It can be merged again with others.
inline Signature merge(Signature first, Signature second) {
  if (first.kind == OpKind::all_to_all_v) second.count = first.count += second.count;
  first.disputed |= static_cast<std::uint8_t>(first != second);
  return first;
}

struct Gathered {
  Signature merged;
  /// The ranks' inputs, end to end.
  Bytes inputs;
  TemporaryBuffer storage;
};

Gathered merge_and_gather(const Peers& peers, const Signature& call, Bytes in);
/// Unless the result is disputed, `out` gets the reduction of all ranks' `in`, from byte `offset` on.
Signature merge_and_reduce(const Peers& peers, const Signature& call, const Reduction& reduction, Bytes in,
                           std::size_t offset, MutableBytes out);

// The rest trust that the ranks agree on all sizes.

inline constexpr int every_rank = -1;

/// Reduces all ranks' `in` to the `out` of `root`, or of every_rank. Others pass an empty `out`.
void reduce(const Peers& peers, const Reduction& reduction, Bytes in, MutableBytes out, int root);
/// Reduces all ranks' blocks[r] to rank r's `out`.
void reduce_scatter(const Peers& peers, const Reduction& reduction, std::span<const Bytes> blocks,
                    MutableBytes out);
/// Copies the root's `in` to the `out` of the others. The unused one is empty.
void broadcast(const Peers& peers, Bytes in, MutableBytes out, int root);
/// Copies rank r's to[s] to rank s's from[r].
void all_to_all(const Peers& peers, std::span<const Bytes> to, std::span<const MutableBytes> from);

/// Which of a list of blocks each rank speaks for: those from start(rank) up to start(rank + 1).
struct BlockOwners {
  /// One more than there are ranks. Empty if each rank has one block.
  std::span<const int> starts{};

  std::size_t start(int rank) const noexcept {
    return static_cast<std::size_t>(starts.empty() ? rank : starts[rank]);
  }
};

/// Fills the other ranks' blocks. This rank's are filled already.
void all_gather(const Peers& peers, std::span<const MutableBytes> blocks, BlockOwners owners = {});
/// Copies each rank's blocks, `mine`, to their place in the root's `all`. Blocks have one size.
void gather(const Peers& peers, Bytes mine, MutableBytes all, int root, BlockOwners owners = {});
/// The reverse.
void scatter(const Peers& peers, Bytes all, MutableBytes mine, int root, BlockOwners owners = {});

/// Visits the blocks, with those that touch in memory joined.
template <class Visit>
void for_each_run(std::span<const MutableBytes> blocks, Visit visit) {
  MutableBytes run;
  for (const MutableBytes& block : blocks) {
    if (block.empty()) continue;
    if (block.data() == run.data() + run.size()) {
      run = {run.data(), run.size() + block.size()};
    } else {
      if (!run.empty()) visit(run);
      run = block;
    }
  }
  if (!run.empty()) visit(run);
}

}  // namespace collectives::detail::algorithms
