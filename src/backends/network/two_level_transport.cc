#include "backends/network/two_level_transport.h"

#include <bit>

#include "algorithms/algorithms.h"
#include "backends/cpu/agreement.h"
#include "backends/cpu/collectives.h"
#include "base/names.h"

namespace collectives::detail {

TwoLevelTransport::TwoLevelTransport(Roster roster, Hosts hosts, const Segment& segment, Exchange& exchange,
                                     Team& team)
    : Transport(std::move(roster)),
      hosts_(std::move(hosts)),
      host_(hosts_.of[rank()]),
      inline_limit_(network_inline_bytes(hosts_.count())),
      chunk_bytes_(two_level_chunk_bytes(hosts_.count())),
      exchange_(exchange),
      local_(segment, team),
      local_to_(neighbours().size()),
      local_from_(neighbours().size()) {
  for (const std::vector<int>& ranks : hosts_.ranks) {
    if (local_.rank() == 0) leader_ranks_.push_back(ranks[0]);
    largest_host_ = std::max(largest_host_, ranks.size());
    smallest_host_ = std::min(smallest_host_, ranks.size());
  }
  inline_limit_ = std::min(inline_limit_, shm_inline_bytes(static_cast<int>(largest_host_)));
  if (local_.rank() == 0) leaders_.emplace(exchange, leader_ranks_, host_);
}

TwoLevelTransport::Stages TwoLevelTransport::stages_of(const Reduction& reduction) const {
  if (reduction.op != ReduceOp::avg) return {reduction, reduction};
  if (!is_narrow_float(reduction.type)) return {{reduction.type, ReduceOp::sum}, reduction};
  // A host's sum may not fit the type, so it crosses the network divided by a power of two.
  const auto scale = static_cast<double>(std::bit_ceil(largest_host_));
  return {{reduction.type, ReduceOp::avg, scale},
          {reduction.type, ReduceOp::avg, reduction.divisor / scale, reduction.quantized}};
}

void TwoLevelTransport::all_to_all_locally(Watch& watch) {
  local_.all_to_all(local_to_, local_from_, watch);
  std::ranges::fill(local_to_, Bytes());
  std::ranges::fill(local_from_, MutableBytes());
}

// Signatures are merged on the way up, and the verdict comes down. A small reduction rides along.
bool TwoLevelTransport::begin(const Op& op, Watch& watch) {
  const bool small = is_reduction(op.kind) && op.in.size_bytes() <= inline_limit_;
  const Records& inside = local_.gather_records(watch.call(), small ? bytes_of(op.in) : Bytes(), watch);
  Signature verdict;
  TemporaryBuffer result;
  if (leaders_) {
    const Stages stages = stages_of(reduction_of(op, size()));
    verdict = merge(inside);
    if (small && verdict.disputed == 0 && op.in.count() != 0) {
      result = TemporaryBuffer(op.in.size_bytes());
      detail::reduce(stages.inside, inside.payloads, op.in.count(), result.data());
    }
    verdict =
        algorithms::merge_and_reduce(*leaders_, verdict, stages.between, result.bytes(), 0, result.bytes());
  }
  const Records& announced = local_.gather_records(verdict, result.bytes(), watch);
  if (!is_agreed(*announced.calls[0])) fail_on_disagreement(*this, op, watch);
  if (small) {
    const std::size_t offset = own_offset(op, rank(), static_cast<std::size_t>(size()));
    copy_bytes(bytes_of(op.out).data(), {announced.payloads[0] + offset, op.out.size_bytes()});
  }
  return small;
}

void TwoLevelTransport::reduce(const Reduction& reduction, Bytes in, MutableBytes out, int root,
                               Watch& watch) {
  const Stages stages = stages_of(reduction);
  const int root_host = root == everyone ? everyone : hosts_.of[root];
  const bool host_wants = root == everyone || root_host == host_;
  const TemporaryBuffer scratch(leaders_ && out.empty() ? std::min(in.size(), chunk_bytes_) : 0);
  for (std::size_t offset = 0; offset < in.size(); offset += chunk_bytes_) {
    const Bytes chunk = slice(in, offset, chunk_bytes_);
    const MutableBytes result = slice(out, offset, chunk_bytes_);
    MutableBytes partial;
    if (leaders_) partial = result.empty() ? scratch.bytes().first(chunk.size()) : result;
    local_.reduce(stages.inside, chunk, partial, 0, watch);
    if (leaders_) {
      algorithms::reduce(*leaders_, stages.between, partial, host_wants ? partial : MutableBytes(),
                         root_host);
    }
    if (root == everyone) {
      local_.broadcast(partial, leaders_ ? MutableBytes() : result, 0, watch);
    } else if (host_wants) {
      local_to_[hosts_.index_of[root]] = partial;
      local_from_[0] = result;
      all_to_all_locally(watch);
    }
  }
}

// Each step takes a piece of every block, packed host by host, so that all leaders have work at once.
void TwoLevelTransport::reduce_scatter(const Reduction& reduction, std::span<const Bytes> blocks,
                                       MutableBytes out, Watch& watch) {
  const Stages stages = stages_of(reduction);
  const std::size_t step = piece_bytes(chunk_bytes_, size());
  const std::size_t end = longest(blocks);
  const TemporaryBuffer scratch(std::min(step, end) * blocks.size());
  std::vector<Bytes> by_host(hosts_.ranks.size());
  for (std::size_t offset = 0; offset < end; offset += step) {
    std::byte* const start = scratch.data();
    std::byte* cursor = start;
    MutableBytes ours;
    for (int host = 0; host < hosts_.count(); ++host) {
      std::byte* const first = cursor;
      for (const int owner : hosts_.ranks[host]) {
        const Bytes piece = slice(blocks[owner], offset, step);
        copy_bytes(cursor, piece);
        if (leaders_ && host == host_) local_to_[hosts_.index_of[owner]] = {cursor, piece.size()};
        cursor += piece.size();
      }
      by_host[host] = {first, cursor};
      if (host == host_) ours = {first, cursor};
    }
    const MutableBytes packed(start, cursor);
    local_.reduce(stages.inside, packed, leaders_ ? packed : MutableBytes(), 0, watch);
    if (leaders_) algorithms::reduce_scatter(*leaders_, stages.between, by_host, ours);
    local_from_[0] = slice(out, offset, step);
    all_to_all_locally(watch);
  }
}

void TwoLevelTransport::broadcast(Bytes in, MutableBytes out, int root, Watch& watch) {
  const int root_host = hosts_.of[root];
  for (std::size_t offset = 0; offset < in.size() + out.size(); offset += chunk_bytes_) {
    const Bytes given = slice(in, offset, chunk_bytes_);
    const MutableBytes wanted = slice(out, offset, chunk_bytes_);
    if (host_ == root_host) {
      local_.broadcast(given, wanted, hosts_.index_of[root], watch);
      if (leaders_) algorithms::broadcast(*leaders_, rank() == root ? given : wanted, {}, root_host);
    } else if (leaders_) {
      algorithms::broadcast(*leaders_, {}, wanted, root_host);
      local_.broadcast(wanted, {}, 0, watch);
    } else {
      local_.broadcast({}, wanted, 0, watch);
    }
  }
}

void TwoLevelTransport::all_to_all(std::span<const Bytes> to, std::span<const MutableBytes> from,
                                   Watch& watch) {
  for (int other = 0; other < size(); ++other) {
    if (hosts_.of[other] == host_) {
      local_to_[hosts_.index_of[other]] = to[other];
      local_from_[hosts_.index_of[other]] = from[other];
    } else {
      exchange_.send(other, to[other]);
      exchange_.receive(other, from[other]);
    }
  }
  exchange_.await_all();
  all_to_all_locally(watch);
}

}  // namespace collectives::detail
