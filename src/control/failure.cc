#include "control/failure.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"

namespace collectives::detail {

std::string describe_process(std::span<const Member> members, int world_rank) {
  const Member& member = members[world_rank];
  return fmt::format("world rank {} (pid {} on {})", world_rank, member.pid, member.host_name);
}

void Opinions::add(int rank, const std::string& opinion) {
  const auto camp = std::ranges::find(camps_, opinion, &Camp::opinion);
  if (camp == camps_.end()) {
    camps_.push_back({opinion, {rank}});
  } else {
    camp->ranks.push_back(rank);
  }
}

Failure Opinions::violation(std::string_view headline, std::string_view advice) const {
  std::vector<Camp> camps = camps_;
  std::ranges::sort(camps, {},
                    [](const Camp& camp) { return std::pair(-std::ssize(camp.ranks), camp.ranks[0]); });
  const bool has_majority = camps.size() > 1 && camps[0].ranks.size() > camps[1].ranks.size();
  Failure failure{.code = ErrorCode::contract_violation, .cause = std::string(headline)};
  for (const Camp& camp : camps) {
    std::string who = format_ranks(camp.ranks);
    if (camp.ranks.size() == 1) {
      const int world_rank = world_ranks_[camp.ranks[0]];
      const Member& member = members_[world_rank];
      who += fmt::format(" (world rank {}, pid {} on {})", world_rank, member.pid, member.host_name);
    }
    failure.cause += fmt::format("\n  {}: {}", who, camp.opinion);
    if (!has_majority || &camp == camps.data()) continue;
    for (const int rank : camp.ranks) failure.culprits.push_back(world_ranks_[rank]);
  }
  failure.cause += fmt::format("\n{}", advice);
  return failure;
}

}  // namespace collectives::detail
