// Each collective in terms of a transport, written once for all of them.
#pragma once

#include "backends/cpu/transport.h"

namespace collectives::detail {

/// The largest input that any rank has in a call, which all can tell from its signature. SIZE_MAX if
/// they cannot.
inline std::size_t largest_input(const Signature& call, int ranks) {
  if (call.kind == OpKind::all_to_all_v) return SIZE_MAX;
  const bool has_blocks =
      call.kind == OpKind::reduce_scatter || call.kind == OpKind::scatter || call.kind == OpKind::all_to_all;
  return call.count * size_of(call.data_type()) * static_cast<std::size_t>(has_blocks ? ranks : 1);
}

inline Reduction reduction_of(const Op& op, int ranks) {
  return {op.in.type(), op.reduction, static_cast<double>(ranks), op.quantized};
}

/// Where the part of the input that `rank` gets a result for starts, in bytes.
std::size_t own_offset(const Op& op, int rank, std::size_t ranks);

/// Runs collectives on a transport that spans a team.
class Collectives {
 public:
  explicit Collectives(Transport& transport) : transport_(transport) {}

  void run(const Op& op, Watch& watch) {
    if (!transport_.begin(op, watch)) run_bulk(op, watch);
  }

 private:
  void run_bulk(const Op& op, Watch& watch);

  Transport& transport_;
};

}  // namespace collectives::detail
