// The collectives of TwoLevelTransport that move each rank's block as it is.
#include <array>

#include "algorithms/algorithms.h"
#include "backends/network/two_level_transport.h"

namespace collectives::detail {

void TwoLevelTransport::all_gather(Bytes mine, std::span<const MutableBytes> into, Watch& watch) {
  const bool has_few_peers =
      hosts_.count() <= most_direct_ranks && into.size() <= most_direct_blocks * smallest_host_;
  if (has_few_peers) return all_gather_directly(mine, into, watch);
  all_gather_through_leaders(mine, into, watch);
}

// A block goes to one rank of each other host, chosen in turn, which passes it to its neighbours.
void TwoLevelTransport::all_gather_directly(Bytes mine, std::span<const MutableBytes> into, Watch& watch) {
  const std::size_t width = neighbours().size();
  const auto me = static_cast<std::size_t>(local_.rank());
  std::array<std::size_t, most_direct_ranks> ranks_before{};  // by host: its ranks below this one
  blocks_.clear();
  for (int other = 0; other < size(); ++other) {
    if (other < rank()) ++ranks_before[hosts_.of[other]];
    if (hosts_.of[other] == host_) continue;
    if (blocks_.size() % width == me) exchange_.receive(other, into[other]);
    blocks_.push_back(into[other]);
  }
  for (int host = 0; host < hosts_.count(); ++host) {
    const std::vector<int>& ranks = hosts_.ranks[host];
    const std::size_t place_among_its_strangers = static_cast<std::size_t>(rank()) - ranks_before[host];
    if (host != host_) exchange_.send(ranks[place_among_its_strangers % ranks.size()], mine);
  }
  exchange_.await_all();

  const std::size_t relayed = round_up(blocks_.size(), width);
  blocks_.resize(relayed);
  for (const int neighbour : neighbours()) blocks_.push_back(into[neighbour]);
  local_.all_gather(mine, std::span(blocks_).last(width), watch);
  for (std::size_t first = 0; first < relayed; first += width) {
    local_.all_gather(blocks_[first + me], std::span(blocks_).subspan(first, width), watch);
  }
}

void TwoLevelTransport::all_gather_through_leaders(Bytes mine, std::span<const MutableBytes> into,
                                                   Watch& watch) {
  blocks_.resize(into.size());
  for (int other = 0; other < size(); ++other) blocks_[place_of(other)] = into[other];
  const std::span<const MutableBytes> blocks = blocks_;
  local_.all_gather(mine, blocks.subspan(hosts_.starts[host_], neighbours().size()), watch);
  if (leaders_) algorithms::all_gather(*leaders_, blocks, {hosts_.starts});

  // The ranks of a host agree on the runs, since each rank's blocks lie end to end in rank order.
  std::ranges::copy(into, blocks_.begin());
  for (const int neighbour : neighbours()) blocks_[neighbour] = {};
  algorithms::for_each_run(blocks, [&](MutableBytes run) {
    local_.broadcast(leaders_ ? run : Bytes(), leaders_ ? MutableBytes() : run, 0, watch);
  });
}

MutableBytes TwoLevelTransport::host_part(MutableBytes packed) const {
  const std::size_t piece = packed.size() / static_cast<std::size_t>(size());
  return packed.subspan(piece * static_cast<std::size_t>(hosts_.starts[host_]), piece * neighbours().size());
}

// Each step takes a piece of every block. The leaders pack them host by host, and the root unpacks them.
void TwoLevelTransport::gather(Bytes mine, MutableBytes all, int root, Watch& watch) {
  if (size() <= most_direct_gather_ranks) return Transport::gather(mine, all, root, watch);
  const auto ranks = static_cast<std::size_t>(size());
  const std::size_t step = piece_bytes(chunk_bytes_, size());
  const bool packs = leaders_ || rank() == root;
  const TemporaryBuffer scratch(packs ? std::min(step, mine.size()) * ranks : 0);
  for (std::size_t offset = 0; offset < mine.size(); offset += step) {
    const Bytes own = slice(mine, offset, step);
    const MutableBytes packed = slice(scratch.bytes(), 0, own.size() * ranks);
    local_.gather(own, leaders_ ? host_part(packed) : MutableBytes(), 0, watch);
    if (leaders_) algorithms::gather(*leaders_, host_part(packed), packed, hosts_.of[root], {hosts_.starts});
    if (hosts_.of[root] == host_ && root != neighbours()[0]) {
      if (leaders_) local_to_[hosts_.index_of[root]] = packed;
      if (rank() == root) local_from_[0] = packed;
      all_to_all_locally(watch);
    }
    for (int owner = 0; owner < size() && rank() == root; ++owner) {
      copy_bytes(&all[mine.size() * owner + offset],
                 packed.subspan(own.size() * place_of(owner), own.size()));
    }
  }
}

// The reverse of gather().
void TwoLevelTransport::scatter(Bytes all, MutableBytes mine, int root, Watch& watch) {
  if (size() <= most_direct_gather_ranks) return Transport::scatter(all, mine, root, watch);
  const auto ranks = static_cast<std::size_t>(size());
  const std::size_t step = piece_bytes(chunk_bytes_, size());
  const bool packs = leaders_ || rank() == root;
  const TemporaryBuffer scratch(packs ? std::min(step, mine.size()) * ranks : 0);
  for (std::size_t offset = 0; offset < mine.size(); offset += step) {
    const MutableBytes own = slice(mine, offset, step);
    const MutableBytes packed = slice(scratch.bytes(), 0, own.size() * ranks);
    for (int owner = 0; owner < size() && rank() == root; ++owner) {
      copy_bytes(&packed[own.size() * place_of(owner)],
                 all.subspan(mine.size() * owner + offset, own.size()));
    }
    if (hosts_.of[root] == host_ && root != neighbours()[0]) {
      if (rank() == root) local_to_[0] = packed;
      if (leaders_) local_from_[hosts_.index_of[root]] = packed;
      all_to_all_locally(watch);
    }
    if (leaders_) algorithms::scatter(*leaders_, packed, host_part(packed), hosts_.of[root], {hosts_.starts});
    local_.scatter(leaders_ ? host_part(packed) : MutableBytes(), own, 0, watch);
  }
}

}  // namespace collectives::detail
