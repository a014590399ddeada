// Comparing the ranks' signatures, and saying how they differ.
#pragma once

#include "algorithms/algorithms.h"
#include "backends/cpu/transport.h"

namespace collectives::detail {

/// One signature that stands for all of `records`. It can be merged again with others.
inline Signature merge(const Records& records) {
  Signature merged = *records.calls[0];
  for (const Signature* call : std::span(records.calls).subspan(1)) merged = algorithms::merge(merged, *call);
  return merged;
}

/// Whether the merged signature of a whole group shows that its calls match.
inline bool is_agreed(const Signature& merged) {
  return merged.disputed == 0 && (merged.kind != OpKind::all_to_all_v || merged.count == 0);
}

/// Every member calls this once it knows that the calls do not match. They tell each other what they
/// called, and the group fails. `transport` spans the team.
[[noreturn]] void fail_on_disagreement(Transport& transport, const Op& op, Watch& watch);

/// The failure for a send and the receive that it met, whose types or counts differ.
Failure transfer_mismatch(const Team& team, int sender, const Signature& send, const Signature& receive);

}  // namespace collectives::detail
