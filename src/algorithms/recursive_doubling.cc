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

/// Extends what `known` holds from this rank's half to the level's whole range. Returns the length of the
/// other half's payload.
std::size_t double_once(const Peers& peers, const TreeLevel& level, Gathered& known) {
  const DoublingHeader ours{known.merged, known.inputs.size()};
  for (const int reader : {level.reader, level.second_reader}) {
    peers.send(reader, std::as_bytes(std::span(&ours, 1)));
    peers.send(reader, known.inputs);
  }
  DoublingHeader theirs;
  peers.receive(level.source, std::as_writable_bytes(std::span(&theirs, 1)));
  peers.await_receives();
  if (theirs.length > most_inline_bytes) {
    peers.await_all();
    refuse_payload(peers, level.source, theirs.length);
  }

  const bool is_first = level.own.first < level.other.first;
  TemporaryBuffer both(ours.length + theirs.length);
  peers.receive(level.source, both.bytes().subspan(is_first ? ours.length : 0, theirs.length));
  peers.await_all();
  copy_bytes(both.data() + (is_first ? 0 : theirs.length), known.inputs);
  known.merged = is_first ? merge(ours.merged, theirs.merged) : merge(theirs.merged, ours.merged);
  known.inputs = known.merged.disputed == 0 ? both.bytes() : Bytes();
  known.storage = std::move(both);
  return theirs.length;
}

}  // namespace

Gathered merge_and_gather(const Peers& peers, const Signature& call, Bytes in) {
  Gathered known{call, in, {}};
  for (const TreeLevel& level : peers.levels()) double_once(peers, level, known);
  return known;
}

// A clique gathers its inputs. Each level above it begins by reducing what the level below gathered.
Signature merge_and_reduce(const Peers& peers, const Signature& call, const Reduction& reduction, Bytes in,
                           std::size_t offset, MutableBytes out) {
  const StagedReduction stages(reduction, peers.size());
  const std::size_t count = in.size() / stages.element_size();
  Gathered known{call, in, {}};
  std::size_t operand_bytes = in.size();
  bool holds_inputs = true;
  const auto combine = [&](bool is_last, std::size_t first, std::size_t length, std::byte* result) {
    const std::size_t skipped = first * (holds_inputs ? stages.element_size() : stages.partial_size());
    std::array<const std::byte*, most_direct_ranks> operands{};
    std::size_t found = 0;
    for (std::size_t at = 0; at < known.inputs.size(); at += operand_bytes) {
      operands[found++] = &known.inputs[at] + skipped;
    }
    stages.combine({holds_inputs, is_last}, std::span(operands).first(found), length, result);
  };

  for (const TreeLevel& level : peers.levels()) {
    if (!level.range.is_clique() && !known.inputs.empty()) {
      TemporaryBuffer partial(count * stages.partial_size());
      combine(false, 0, count, partial.data());
      known.inputs = partial.bytes();
      known.storage = std::move(partial);
      operand_bytes = known.inputs.size();
      holds_inputs = false;
    }
    const std::size_t length = double_once(peers, level, known);
    const auto operands = static_cast<std::size_t>(level.range.is_clique() ? level.other.size : 1);
    if (known.merged.disputed == 0 && length != operands * operand_bytes)
      refuse_payload(peers, level.source, length);
  }
  if (known.merged.disputed == 0 && !out.empty()) {
    combine(true, offset / stages.element_size(), out.size() / stages.element_size(), out.data());
  }
  return known.merged;
}

}  // namespace collectives::detail::algorithms
