// For the libraries above the groups, which fail a group as one of its ranks.
#pragma once

#include <collectives/communicator.h>
#include <fmt/core.h>

namespace collectives::detail {

/// A cause for Communicator::fail() that blames this rank: "world rank 6 (pid 9113 on node-b) <what>".
inline Error own_fault(const Communicator& group, ErrorCode code, std::string_view what) {
  const RankInfo self = group.rank_info(group.rank());
  return {code,
          fmt::format("world rank {} (pid {} on {}) {}", self.world_rank, self.pid, self.host_name, what),
          {self.world_rank}};
}

}  // namespace collectives::detail
