// Which ranks protect each other, and which losses that bears.
#pragma once

#include <collectives/checkpoint.h>

#include <string>
#include <vector>

#include "base/wire.h"

namespace collectives::detail {

/// As a caller would write it: "{.ranks = 2}".
std::string describe_losses(checkpoint::Losses losses);

/// Ranks that share one code. They make as many stripes as they are, and each holds one shard of every
/// stripe, at a different position in each. So each has one shard at every position: its state, cut into the
/// data shards, and as much parity as any other.
struct ParityGroup {
  int width() const noexcept { return static_cast<int>(ranks.size()); }
  int data_shards() const noexcept { return width() - parity_shards; }
  int holder(int stripe, int position) const noexcept { return ranks[(stripe + position) % width()]; }

  std::vector<int> ranks;
  int parity_shards = 0;
};

/// Ranks here are ranks of the group that saves.
class CodeLayout {
 public:
  /// Bears as much of `wanted` as it can, in the number of parity groups that takes the least memory. `hosts`
  /// gives each rank's.
  CodeLayout(std::vector<int> world_ranks, std::vector<int> hosts, checkpoint::Losses wanted);

  void write(WireWriter& writer) const;
  static CodeLayout read(WireReader& reader);
  /// The process that now has that rank's share.
  void reassign(int rank, int world_rank, int host);

  const std::vector<int>& world_ranks() const noexcept { return world_ranks_; }
  const std::vector<ParityGroup>& parity_groups() const noexcept { return parity_groups_; }
  const ParityGroup& parity_group_of(int rank) const;

  /// `present` holds the world ranks that are left.
  bool is_whole_with(const std::vector<int>& present) const;
  checkpoint::Losses bearable_with(const std::vector<int>& present) const;

 private:
  CodeLayout() = default;

  std::vector<int> present_in(const ParityGroup& parity_group, const std::vector<int>& present) const;
  /// How many of `ranks` each of their hosts has, largest first.
  std::vector<int> host_sizes(const std::vector<int>& ranks) const;
  /// Empty if a parity group would be left without data shards.
  std::vector<ParityGroup> distribute(int parity_groups, checkpoint::Losses wanted) const;

  std::vector<int> world_ranks_;
  std::vector<int> hosts_;
  std::vector<ParityGroup> parity_groups_;
};

}  // namespace collectives::detail
