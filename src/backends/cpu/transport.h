#pragma once

#include <span>
#include <vector>

#include "algorithms/reduce/reduce.h"
#include "base/memory.h"
#include "call/op.h"
#include "control/roster.h"
#include "control/watch.h"

namespace collectives::detail {

/// Carries collectives on CPU memory among a roster's ranks. A collective is begin() and then, unless
/// that finished it, one of the bulk patterns, which trust that the ranks agree on all sizes.
class Transport {
 public:
  static constexpr int everyone = -1;

  explicit Transport(Roster roster) : roster_(std::move(roster)) {}
  virtual ~Transport() = default;

  int rank() const noexcept { return roster_.rank; }
  int size() const noexcept { return roster_.size; }
  int team_rank(int rank) const noexcept { return roster_.team_ranks[rank]; }
  std::span<const int> team_ranks() const noexcept { return roster_.team_ranks; }

  /// Room for a call's buffers, cut into a block for each rank. It is empty until a call needs it.
  struct Blocks {
    std::vector<Bytes> inputs;
    std::vector<MutableBytes> outputs;
  };
  Blocks& call_blocks() noexcept { return call_blocks_; }

  /// Compares all ranks' signatures, and fails the group if they differ. A small call travels with its
  /// signature; the result says whether it did and so is finished.
  virtual bool begin(const Op& op, Watch& watch) = 0;

  /// Reduces all ranks' `in` to the `out` of `root`, or of everyone. Others pass an empty `out`.
  virtual void reduce(const Reduction& reduction, Bytes in, MutableBytes out, int root, Watch& watch) = 0;
  /// Reduces all ranks' blocks[r] to rank r's `out`.
  virtual void reduce_scatter(const Reduction& reduction, std::span<const Bytes> blocks, MutableBytes out,
                              Watch& watch) = 0;
  /// Copies the root's `in` to the `out` of the others. The unused one is empty.
  virtual void broadcast(Bytes in, MutableBytes out, int root, Watch& watch) = 0;
  /// Copies rank r's `mine` to every rank's into[r]. A transport that spans a team takes blocks that lie end
  /// to end.
  virtual void all_gather(Bytes mine, std::span<const MutableBytes> into, Watch& watch) = 0;
  /// Copies rank r's `mine` to block r of the root's `all`, which is empty elsewhere, and the reverse. Unless
  /// overridden, they are an all_to_all().
  virtual void gather(Bytes mine, MutableBytes all, int root, Watch& watch);
  virtual void scatter(Bytes all, MutableBytes mine, int root, Watch& watch);
  /// Copies rank r's to[s] to rank s's from[r].
  virtual void all_to_all(std::span<const Bytes> to, std::span<const MutableBytes> from, Watch& watch) = 0;

 private:
  Roster roster_;
  Blocks call_blocks_;
};

/// What each rank passed to gather_records(), indexed by rank.
struct Records {
  explicit Records(int ranks) : calls(static_cast<std::size_t>(ranks)), payloads(calls.size()) {}

  std::vector<const Signature*> calls;
  std::vector<const std::byte*> payloads;
};

/// A transport in which every rank hears directly from every other.
class FlatTransport : public Transport {
 public:
  FlatTransport(Roster roster, std::size_t inline_limit)
      : Transport(std::move(roster)), inline_limit_(inline_limit) {
    // No call on shared memory allocates.
    call_blocks().inputs.reserve(team_ranks().size());
    call_blocks().outputs.reserve(team_ranks().size());
  }

  /// An all-gather that is safe whatever the ranks pass, as long as payloads are within the inline
  /// limit. The result is valid until the next call of any kind, and the caller may change it. This
  /// rank's own entries may point to the arguments.
  virtual Records& gather_records(const Signature& call, Bytes payload, Watch& watch) = 0;

  bool begin(const Op& op, Watch& watch) final;

 private:
  /// This rank has read `part` of the root's payload, and had none of its own.
  virtual void done_with(Bytes /*part*/) noexcept {}

  std::size_t inline_limit_;
};

/// What one of `parts` ranks reduces of `bytes`, cut on cache lines.
template <class Byte>
std::span<Byte> share_of(std::span<Byte> bytes, int part, int parts) {
  const std::size_t each =
      (bytes.size() + static_cast<std::size_t>(parts) * 64 - 1) / 64 / static_cast<std::size_t>(parts) * 64;
  return slice(bytes, each * static_cast<std::size_t>(part), each);
}

template <class Span>
std::size_t longest(std::span<const Span> spans) {
  std::size_t most = 0;
  for (const Span& span : spans) most = std::max(most, span.size());
  return most;
}

}  // namespace collectives::detail
