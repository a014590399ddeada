#include "backends/network/network_transport.h"

#include "algorithms/algorithms.h"
#include "backends/cpu/agreement.h"
#include "backends/cpu/collectives.h"
#include "base/errors.h"

namespace collectives::detail {
namespace {

static_assert(Transport::everyone == algorithms::every_rank);

/// Whether every rank has an input of the largest size, and passes on all of them.
bool gathers_all_inputs(OpKind kind) {
  return !is_reduction(kind) && kind != OpKind::broadcast && kind != OpKind::scatter &&
         kind != OpKind::all_gather_v;
}

/// Takes this rank's output from all ranks' inputs, end to end.
void finish_from_gathered(Bytes inputs, const Op& op, int rank, std::size_t ranks) {
  const MutableBytes out = bytes_of(op.out);
  if (out.empty()) return;
  const bool is_blockwise = op.kind == OpKind::scatter || op.kind == OpKind::all_to_all;
  if (inputs.size() != out.size() * (is_blockwise ? ranks : 1)) {
    throw_error(ErrorCode::system, "the other ranks' inputs came to {} bytes, which do not fit the call",
                inputs.size());
  }
  const std::size_t sources = op.kind == OpKind::all_to_all ? ranks : 1;
  const std::size_t each = out.size() / sources;
  const std::size_t offset = own_offset(op, rank, ranks);
  for (std::size_t from = 0; from < sources; ++from) {
    copy_bytes(&out[from * each], inputs.subspan(from * out.size() + offset, each));
  }
}

}  // namespace

NetworkTransport::NetworkTransport(Exchange& exchange, const Roster& roster)
    : Transport(roster), peers_(exchange, team_ranks(), rank()) {}

bool NetworkTransport::begin(const Op& op, Watch& watch) {
  const Signature& call = watch.call();
  const auto ranks = static_cast<std::size_t>(size());
  const bool small =
      largest_input(call, size()) <=
      (gathers_all_inputs(op.kind) ? network_inline_block_bytes(size()) : network_inline_bytes(size()));
  const Bytes in = small ? bytes_of(op.in) : Bytes();
  if (small && is_reduction(op.kind)) {
    const Signature merged = algorithms::merge_and_reduce(peers_, call, reduction_of(op, size()), in,
                                                          own_offset(op, rank(), ranks), bytes_of(op.out));
    if (!is_agreed(merged)) fail_on_disagreement(*this, op, watch);
    return true;
  }
  const algorithms::Gathered gathered = algorithms::merge_and_gather(peers_, call, in);
  if (!is_agreed(gathered.merged)) fail_on_disagreement(*this, op, watch);
  if (small) finish_from_gathered(gathered.inputs, op, rank(), ranks);
  return small;
}

void NetworkTransport::reduce(const Reduction& reduction, Bytes in, MutableBytes out, int root,
                              Watch& /*watch*/) {
  algorithms::reduce(peers_, reduction, in, out, root);
}

void NetworkTransport::reduce_scatter(const Reduction& reduction, std::span<const Bytes> blocks,
                                      MutableBytes out, Watch& /*watch*/) {
  algorithms::reduce_scatter(peers_, reduction, blocks, out);
}

void NetworkTransport::broadcast(Bytes in, MutableBytes out, int root, Watch& /*watch*/) {
  algorithms::broadcast(peers_, in, out, root);
}

void NetworkTransport::all_gather(Bytes mine, std::span<const MutableBytes> into, Watch& /*watch*/) {
  copy_bytes(into[rank()].data(), mine);
  algorithms::all_gather(peers_, into);
}

void NetworkTransport::gather(Bytes mine, MutableBytes all, int root, Watch& /*watch*/) {
  algorithms::gather(peers_, mine, all, root);
}

void NetworkTransport::scatter(Bytes all, MutableBytes mine, int root, Watch& /*watch*/) {
  algorithms::scatter(peers_, all, mine, root);
}

void NetworkTransport::all_to_all(std::span<const Bytes> to, std::span<const MutableBytes> from,
                                  Watch& /*watch*/) {
  algorithms::all_to_all(peers_, to, from);
}

}  // namespace collectives::detail
