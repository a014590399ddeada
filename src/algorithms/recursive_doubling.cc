// At each level of the tree a rank tells a neighbour what its half knows. Who talks to whom does not depend
// on the call, and each message says how long it is, so ranks that disagree still stay in step.
#include <array>

#include "algorithms/algorithms.h"
#include "algorithms/staged_reduction.h"
#include "base/errors.h"

namespace collectives::detail::algorithms {
namespace {

struct DoublingHeader {
  Signature merged;
  std::uint64_t length = 0;  // of the payload that follows
};

[[noreturn]] void refuse_payload(const Peers& peers, int peer, std::uint64_t length) {
  throw_error(ErrorCode::system, "rank {} sent {} bytes with its signature, which do not fit the call",
              peers.address_of(peer), length);
}

/// Tells the level's readers what this rank's half knows, which is `merged` and `payload`, and extends
/// `merged` to the whole range. The other half's payload goes to room(length).
template <class Room>
void double_once(const Peers& peers, const TreeLevel& level, Signature& merged,
                 std::span<const Bytes> payload, Room room) {
  DoublingHeader ours{merged};
  for (const Bytes part : payload) ours.length += part.size();
  for (const int reader : {level.reader, level.second_reader}) {
    peers.send(reader, std::as_bytes(std::span(&ours, 1)));
    for (const Bytes part : payload) peers.send(reader, part);
  }
  DoublingHeader theirs;
  peers.receive(level.source, std::as_writable_bytes(std::span(&theirs, 1)));
  peers.await_receives();
  if (theirs.length > most_inline_bytes) {
    peers.await_all();
    refuse_payload(peers, level.source, theirs.length);
  }
  peers.receive(level.source, room(theirs.length));
  peers.await_all();
  merged = level.own.first < level.other.first ? merge(merged, theirs.merged) : merge(theirs.merged, merged);
}

}  // namespace

Gathered merge_and_gather(const Peers& peers, const Signature& call, Bytes in) {
  Gathered known{call, in, {}};
  for (const TreeLevel& level : peers.levels()) {
    const bool is_first = level.own.first < level.other.first;
    const Bytes ours = known.inputs;
    TemporaryBuffer both;
    double_once(peers, level, known.merged, {&ours, 1}, [&](std::size_t length) {
      both = TemporaryBuffer(ours.size() + length);
      return both.bytes().subspan(is_first ? ours.size() : 0, length);
    });
    copy_bytes(both.data() + (is_first ? 0 : both.bytes().size() - ours.size()), ours);
    known.inputs = known.merged.disputed == 0 ? both.bytes() : Bytes();
    known.storage = std::move(both);
  }
  return known;
}

// A clique gathers its inputs. Each level above it begins by reducing what the level below gathered.
Signature merge_and_reduce(const Peers& peers, const Signature& call, const Reduction& reduction, Bytes in,
                           std::size_t offset, MutableBytes out) {
  const StagedReduction stages(reduction, peers.size());
  const std::size_t count = in.size() / stages.element_size();
  Signature merged = call;
  // In rank order. They stay where they arrived, in `storage`.
  std::array<Bytes, most_direct_ranks> operands{in};
  std::array<TemporaryBuffer, most_direct_ranks> storage;
  std::size_t known = 1;
  bool holds_inputs = true;
  const auto combine = [&](bool is_last, std::size_t first, std::size_t length, std::byte* result) {
    const std::size_t skipped = first * (holds_inputs ? stages.element_size() : stages.partial_size());
    std::array<const std::byte*, most_direct_ranks> starts{};
    for (std::size_t index = 0; index < known; ++index) starts[index] = operands[index].data() + skipped;
    stages.combine({holds_inputs, is_last}, std::span(starts).first(known), length, result);
  };

  for (const TreeLevel& level : peers.levels()) {
    if (!level.range.is_clique() && merged.disputed == 0) {
      TemporaryBuffer partial(count * stages.partial_size());
      combine(false, 0, count, partial.data());
      operands[0] = partial.bytes();
      storage[0] = std::move(partial);
      known = 1;
      holds_inputs = false;
    }
    TemporaryBuffer theirs;
    double_once(peers, level, merged, std::span(operands).first(merged.disputed == 0 ? known : 0),
                [&](std::size_t length) { return (theirs = TemporaryBuffer(length)).bytes(); });
    if (merged.disputed != 0) continue;
    const auto more = static_cast<std::size_t>(level.range.is_clique() ? level.other.size : 1);
    const std::size_t each = operands[0].size();
    if (theirs.bytes().size() != more * each) refuse_payload(peers, level.source, theirs.bytes().size());
    for (std::size_t index = 0; index < more; ++index)
      operands[known + index] = theirs.bytes().subspan(index * each, each);
    if (level.other.first < level.own.first)
      std::rotate(operands.begin(), operands.begin() + known, operands.begin() + known + more);
    storage[known] = std::move(theirs);
    known += more;
  }
  if (merged.disputed == 0 && !out.empty()) {
    combine(true, offset / stages.element_size(), out.size() / stages.element_size(), out.data());
  }
  return merged;
}

}  // namespace collectives::detail::algorithms
