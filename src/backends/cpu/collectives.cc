#include "backends/cpu/collectives.h"

#include <numeric>

#include "backends/cpu/agreement.h"

namespace collectives::detail {
namespace {

/// Cuts `bytes` into a block for each rank: by `counts` of elements of `type`, or evenly if there are none.
template <class Span>
std::span<const Span> cut(Span bytes, int ranks, std::vector<Span>& blocks,
                          std::span<const std::size_t> counts = {}, DataType type = DataType::uint8) {
  blocks.resize(static_cast<std::size_t>(ranks));
  const std::size_t even = bytes.size() / blocks.size();
  for (std::size_t rank = 0; rank < blocks.size(); ++rank) {
    blocks[rank] = bytes.first(counts.empty() ? even : counts[rank] * size_of(type));
    bytes = bytes.subspan(blocks[rank].size());
  }
  return blocks;
}

template <class Span>
std::span<const Span> only_for(int root, Span bytes, int ranks, std::vector<Span>& blocks) {
  blocks.assign(static_cast<std::size_t>(ranks), Span());
  blocks[root] = bytes;
  return blocks;
}

/// Any collective can be finished by a rank that has everyone's input. What is meant for it starts at
/// `offset`.
void finish_from(std::span<const std::byte*> inputs, const Op& op, std::size_t offset) {
  if (op.out.count() == 0) return;
  std::byte* out = bytes_of(op.out).data();
  if (is_reduction(op.kind)) {
    for (const std::byte*& input : inputs) input += offset;
    return reduce(reduction_of(op, static_cast<int>(inputs.size())), inputs, op.out.count(), out);
  }
  if (op.kind == OpKind::broadcast || op.kind == OpKind::scatter) {
    return copy_bytes(out, {inputs[op.root] + offset, op.out.size_bytes()});
  }
  const std::size_t even = op.out.size_bytes() / inputs.size();
  for (std::size_t from = 0; from < inputs.size(); ++from) {
    const std::size_t length = op.out_counts.empty() ? even : op.out_counts[from] * size_of(op.out.type());
    copy_bytes(out, {inputs[from] + offset, length});
    out += length;
  }
}

}  // namespace

std::size_t own_offset(const Op& op, int rank, std::size_t ranks) {
  const auto index = static_cast<std::size_t>(rank);
  if (op.kind == OpKind::reduce_scatter || op.kind == OpKind::scatter) return op.out.size_bytes() * index;
  if (op.kind == OpKind::all_to_all) return op.out.size_bytes() / ranks * index;
  if (op.kind != OpKind::reduce_scatter_v) return 0;
  return std::reduce(op.in_counts.begin(), op.in_counts.begin() + rank) * size_of(op.in.type());
}

void Transport::gather(Bytes mine, MutableBytes all, int root, Watch& watch) {
  all_to_all(only_for(root, mine, size(), call_blocks_.inputs), cut(all, size(), call_blocks_.outputs),
             watch);
}

void Transport::scatter(Bytes all, MutableBytes mine, int root, Watch& watch) {
  all_to_all(cut(all, size(), call_blocks_.inputs), only_for(root, mine, size(), call_blocks_.outputs),
             watch);
}

bool FlatTransport::begin(const Op& op, Watch& watch) {
  const bool small = largest_input(watch.call(), size()) <= inline_limit_;
  const Bytes in = small ? bytes_of(op.in) : Bytes();
  // With one reader, only its block has to travel.
  const bool swaps_blocks =
      size() == 2 && (op.kind == OpKind::all_to_all || op.kind == OpKind::reduce_scatter);
  const auto half = [&](int owner) {
    return in.subspan(in.size() / 2 * static_cast<std::size_t>(owner), in.size() / 2);
  };
  Records& records = gather_records(watch.call(), swaps_blocks ? half(1 - rank()) : in, watch);
  // Merging is the general test, but slower.
  const auto is_mine = [&](const Signature* call) { return same_words(*call, watch.call()); };
  const bool all_same =
      op.kind != OpKind::all_to_all_v && std::all_of(records.calls.begin(), records.calls.end(), is_mine);
  if (!all_same && !is_agreed(merge(records))) fail_on_disagreement(*this, op, watch);
  if (!small) return false;
  if (swaps_blocks) records.payloads[rank()] = half(rank()).data();
  finish_from(records.payloads, op, swaps_blocks ? 0 : own_offset(op, rank(), size()));
  if ((op.kind == OpKind::broadcast || op.kind == OpKind::scatter) && op.root != rank()) {
    done_with({records.payloads[op.root] + own_offset(op, rank(), size()), op.out.size_bytes()});
  }
  return true;
}

void Collectives::run_bulk(const Op& op, Watch& watch) {
  const Bytes in = bytes_of(op.in);
  const MutableBytes out = bytes_of(op.out);
  const Reduction reduction = reduction_of(op, transport_.size());
  Transport::Blocks& blocks = transport_.call_blocks();
  const auto inputs = [&] { return cut(in, transport_.size(), blocks.inputs, op.in_counts, op.in.type()); };
  const auto outputs = [&] {
    return cut(out, transport_.size(), blocks.outputs, op.out_counts, op.out.type());
  };
  switch (op.kind) {
    case OpKind::barrier:
      return;
    case OpKind::all_reduce:
      return transport_.reduce(reduction, in, out, Transport::everyone, watch);
    case OpKind::reduce:
      return transport_.reduce(reduction, in, out, op.root, watch);
    case OpKind::reduce_scatter:
    case OpKind::reduce_scatter_v:
      return transport_.reduce_scatter(reduction, inputs(), out, watch);
    case OpKind::broadcast:
      return transport_.broadcast(in, out, op.root, watch);
    case OpKind::gather:
      return transport_.gather(in, out, op.root, watch);
    case OpKind::scatter:
      return transport_.scatter(in, out, op.root, watch);
    case OpKind::all_to_all:
    case OpKind::all_to_all_v:
      return transport_.all_to_all(inputs(), outputs(), watch);
    default:  // all_gather_v, all_gather, and whatever starts with one
      return transport_.all_gather(in, outputs(), watch);
  }
}

}  // namespace collectives::detail
