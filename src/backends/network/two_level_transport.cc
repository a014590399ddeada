#include "backends/network/two_level_transport.h"

#include <bit>

#include "backends/cpu/agreement.h"
#include "backends/cpu/collectives.h"
#include "channels/tuning.h"

namespace collectives::detail {

TwoLevelTransport::TwoLevelTransport(Roster roster, Hosts hosts, const Segment& segment, Exchange& mesh,
                                     Team& team)
    : Transport(std::move(roster)),
      hosts_(std::move(hosts)),
      host_(hosts_.of[rank()]),
      inline_limit_(network_inline_bytes(hosts_.count())),
      chunk_bytes_(two_level_chunk_bytes(hosts_.count())),
      mesh_(mesh),
      local_(segment, team),
      local_to_(neighbours().size()),
      local_from_(neighbours().size()) {
  std::vector<int> leaders;
  for (const std::vector<int>& ranks : hosts_.ranks) {
    leaders.push_back(ranks[0]);
    largest_host_ = std::max(largest_host_, ranks.size());
  }
  inline_limit_ = std::min(inline_limit_, shm_inline_bytes(static_cast<int>(largest_host_)));
  if (local_.rank() == 0) leaders_.emplace(mesh, Roster(leaders, rank()));
}

TwoLevelTransport::Stages TwoLevelTransport::stages_of(const Reduction& reduction) const {
  if (reduction.op != ReduceOp::avg) return {reduction, reduction};
  if (size_of(reduction.type) != 2) return {{reduction.type, ReduceOp::sum}, reduction};
  // A host's sum may not fit 16 bits, so it crosses the network divided by a power of two.
  const auto scale = static_cast<double>(std::bit_ceil(largest_host_));
  return {{reduction.type, ReduceOp::avg, scale}, {reduction.type, ReduceOp::avg, reduction.divisor / scale}};
}

MutableBytes TwoLevelTransport::scratch(std::size_t bytes) {
  if (!scratch_) scratch_ = std::make_unique_for_overwrite<std::byte[]>(chunk_bytes_);
  return {scratch_.get(), bytes};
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
  MutableBytes result;
  if (leaders_) {
    const Stages stages = stages_of(reduction_of(op, size()));
    const auto reduce_if_agreed = [&](const Reduction& reduction, const Records& records) {
      verdict = merge(records);
      result = scratch(small && verdict.disputed == 0 ? op.in.size_bytes() : 0);
      if (!result.empty()) detail::reduce(reduction, records.payloads, op.in.count(), result.data());
    };
    reduce_if_agreed(stages.inside, inside);
    reduce_if_agreed(stages.between, leaders_->gather_records(verdict, result, watch));
  }
  const Records& announced = local_.gather_records(verdict, result, watch);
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
  for (std::size_t offset = 0; offset < in.size(); offset += chunk_bytes_) {
    const Bytes chunk = slice(in, offset, chunk_bytes_);
    const MutableBytes result = slice(out, offset, chunk_bytes_);
    MutableBytes partial;
    if (leaders_) partial = result.empty() ? scratch(chunk.size()) : result;
    local_.reduce(stages.inside, chunk, partial, 0, watch);
    if (leaders_)
      leaders_->reduce(stages.between, partial, host_wants ? partial : MutableBytes(), root_host, watch);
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
  const std::size_t step = round_down(chunk_bytes_ / blocks.size(), sizeof(std::uint64_t));
  std::vector<Bytes> by_host(hosts_.ranks.size());
  for (std::size_t offset = 0, end = longest(blocks); offset < end; offset += step) {
    std::byte* const start = scratch(0).data();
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
    if (leaders_) leaders_->reduce_scatter(stages.between, by_host, ours, watch);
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
      if (leaders_) leaders_->broadcast(rank() == root ? given : wanted, {}, root_host, watch);
    } else if (leaders_) {
      leaders_->broadcast({}, wanted, root_host, watch);
      local_.broadcast(wanted, {}, 0, watch);
    } else {
      local_.broadcast({}, wanted, 0, watch);
    }
  }
}

// A block goes to one rank of each other host, chosen in turn, which passes it to its neighbours.
void TwoLevelTransport::all_gather(Bytes mine, std::span<const MutableBytes> into, Watch& watch) {
  std::vector<int> strangers;
  std::vector<std::size_t> neighbours_before(hosts_.ranks.size());  // ranks of each host below this one
  for (int other = 0; other < size(); ++other) {
    if (hosts_.of[other] != host_) strangers.push_back(other);
    if (other < rank()) ++neighbours_before[hosts_.of[other]];
  }
  for (int host = 0; host < hosts_.count(); ++host) {
    const std::vector<int>& ranks = hosts_.ranks[host];
    const std::size_t place_among_its_strangers = static_cast<std::size_t>(rank()) - neighbours_before[host];
    if (host != host_) mesh_.send(ranks[place_among_its_strangers % ranks.size()], mine);
  }
  const std::size_t width = neighbours().size();
  const auto me = static_cast<std::size_t>(local_.rank());
  for (std::size_t place = me; place < strangers.size(); place += width) {
    mesh_.receive(strangers[place], into[strangers[place]]);
  }
  (mesh_.await_all(), watch.progressed());

  std::vector<MutableBytes> wave(width);
  for (std::size_t index = 0; index < width; ++index) wave[index] = into[neighbours()[index]];
  local_.all_gather(mine, wave, watch);
  for (std::size_t first = 0; first < strangers.size(); first += width) {
    for (std::size_t index = 0; index < width; ++index) {
      wave[index] = first + index < strangers.size() ? into[strangers[first + index]] : MutableBytes();
    }
    local_.all_gather(wave[me], wave, watch);
  }
}

void TwoLevelTransport::all_to_all(std::span<const Bytes> to, std::span<const MutableBytes> from,
                                   Watch& watch) {
  for (int other = 0; other < size(); ++other) {
    if (hosts_.of[other] == host_) {
      local_to_[hosts_.index_of[other]] = to[other];
      local_from_[hosts_.index_of[other]] = from[other];
    } else {
      mesh_.send(other, to[other]);
      mesh_.receive(other, from[other]);
    }
  }
  (mesh_.await_all(), watch.progressed());
  all_to_all_locally(watch);
}

}  // namespace collectives::detail
