#include "checkpoint/layout.h"

#include <collectives/erasure.h>
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <numeric>

namespace collectives::detail {
namespace {

/// Memory first. Of equals, the code with fewer parity shards is quicker.
std::pair<double, int> cost_of(const std::vector<ParityGroup>& parity_groups) {
  std::pair<double, int> worst;
  for (const ParityGroup& parity_group : parity_groups) {
    worst = std::max(worst, {static_cast<double>(parity_group.width()) / parity_group.data_shards(),
                             parity_group.parity_shards});
  }
  return worst;
}

}  // namespace

std::string describe_losses(checkpoint::Losses losses) {
  std::string text;
  for (const auto& [name, count] : {std::pair("ranks", losses.ranks), std::pair("hosts", losses.hosts)}) {
    if (count == checkpoint::Losses::automatic) continue;
    text += fmt::format("{}.{} = {}", text.empty() ? "" : ", ", name, count);
  }
  return "{" + text + "}";
}

CodeLayout::CodeLayout(std::vector<int> world_ranks, std::vector<int> hosts, checkpoint::Losses wanted)
    : world_ranks_(std::move(world_ranks)), hosts_(std::move(hosts)) {
  std::vector<int> all(hosts_.size());
  std::iota(all.begin(), all.end(), 0);
  const std::vector<int> sizes = host_sizes(all);
  const int ranks = static_cast<int>(all.size());
  const int fewest = (ranks - 1) / checkpoint::ErasureCode::max_shards + 1;
  wanted.ranks = std::min(wanted.ranks, ranks / fewest - 1);
  wanted.hosts = std::min(wanted.hosts, static_cast<int>(sizes.size()) - 1);
  for (; parity_groups_.empty(); --wanted.hosts) {
    // More parity groups help only by parting the ranks of a host.
    const int most = wanted.hosts == 0 ? fewest : std::max(fewest, sizes[0]);
    for (int count = fewest; count <= most; ++count) {
      std::vector<ParityGroup> candidate = distribute(count, wanted);
      if (!candidate.empty() && (parity_groups_.empty() || cost_of(candidate) < cost_of(parity_groups_)))
        parity_groups_ = std::move(candidate);
    }
  }
}

void CodeLayout::write(WireWriter& writer) const {
  writer.put(world_ranks_).put(hosts_).put(parity_groups_.size());
  for (const auto& [ranks, parity_shards] : parity_groups_) writer.put(ranks).put(parity_shards);
}

CodeLayout CodeLayout::read(WireReader& reader) {
  CodeLayout layout;
  layout.world_ranks_ = reader.get<std::vector<int>>();
  layout.hosts_ = reader.get<std::vector<int>>();
  for (auto left = reader.get<std::size_t>(); left > 0; --left)
    layout.parity_groups_.push_back({reader.get<std::vector<int>>(), reader.get<int>()});
  return layout;
}

void CodeLayout::reassign(int rank, int world_rank, int host) {
  world_ranks_[rank] = world_rank;
  hosts_[rank] = host;
}

std::vector<ParityGroup> CodeLayout::distribute(int parity_groups, checkpoint::Losses wanted) const {
  std::vector<int> by_host(hosts_.size());
  std::iota(by_host.begin(), by_host.end(), 0);
  std::ranges::sort(by_host, {}, [this](int rank) { return std::pair(hosts_[rank], rank); });
  std::vector<ParityGroup> candidate(static_cast<std::size_t>(parity_groups));
  for (std::size_t at = 0; at < by_host.size(); ++at)
    candidate[at % candidate.size()].ranks.push_back(by_host[at]);
  for (ParityGroup& parity_group : candidate) {
    std::vector<int> largest = host_sizes(parity_group.ranks);
    largest.resize(static_cast<std::size_t>(wanted.hosts));
    parity_group.parity_shards = std::max(wanted.ranks, std::accumulate(largest.begin(), largest.end(), 0));
    if (parity_group.data_shards() < 1) return {};
  }
  return candidate;
}

std::vector<int> CodeLayout::host_sizes(const std::vector<int>& ranks) const {
  std::map<int, int> by_host;
  for (const int rank : ranks) ++by_host[hosts_[rank]];
  std::vector<int> sizes;
  sizes.reserve(by_host.size());
  for (const auto& [host, size] : by_host) sizes.push_back(size);
  std::ranges::sort(sizes, std::greater());
  return sizes;
}

const ParityGroup& CodeLayout::parity_group_of(int rank) const {
  return *std::ranges::find_if(parity_groups_, [rank](const ParityGroup& parity_group) {
    return std::ranges::count(parity_group.ranks, rank) != 0;
  });
}

std::vector<int> CodeLayout::present_in(const ParityGroup& parity_group,
                                        const std::vector<int>& present) const {
  std::vector<int> ranks = parity_group.ranks;
  std::erase_if(ranks,
                [&](int rank) { return std::ranges::find(present, world_ranks_[rank]) == present.end(); });
  return ranks;
}

bool CodeLayout::is_whole_with(const std::vector<int>& present) const {
  return std::ranges::all_of(parity_groups_, [&](const ParityGroup& parity_group) {
    return std::ssize(present_in(parity_group, present)) >= parity_group.data_shards();
  });
}

checkpoint::Losses CodeLayout::bearable_with(const std::vector<int>& present) const {
  checkpoint::Losses least{INT32_MAX, INT32_MAX};
  for (const ParityGroup& parity_group : parity_groups_) {
    const std::vector<int> ranks = present_in(parity_group, present);
    int spare = std::max(static_cast<int>(ranks.size()) - parity_group.data_shards(), 0);
    least.ranks = std::min(least.ranks, spare);
    int hosts = 0;
    for (const int size : host_sizes(ranks)) {
      spare -= size;
      if (spare >= 0) ++hosts;
    }
    least.hosts = std::min(least.hosts, hosts);
  }
  return least;
}

}  // namespace collectives::detail
