#include "bootstrap/store/job_guard.h"

#include <algorithm>

namespace collectives::detail {

std::optional<Error> JobGuard::objection(const std::string& key, const Claim& claim, const Round& round,
                                         const std::function<bool(ClientId)>& is_connected) const {
  if (!guards(key) || round.claims_of(host_) > 0) return std::nullopt;
  if (claim.rank == 0) {
    if (is_known(claim.process)) return std::nullopt;
    return Error(ErrorCode::unavailable, std::string(foreign_store), {0});
  }
  const auto found = holders_.find(key);
  if (found == holders_.end() || claim.rank >= std::ssize(found->second)) return std::nullopt;
  const Holder& holder = found->second[claim.rank];
  if (holder.process == claim.process || !is_connected(holder.client) || is_known(claim.process)) {
    return std::nullopt;
  }
  return Error(
      ErrorCode::contract_violation,
      fmt::format("2 processes claim rank {}: {}, which has it in a running job, and {}. Jobs that run "
                  "at the same time need different ports, and that one may have a rank of this one. "
                  "To join the running job as a newcomer, set COLLECTIVES_JOIN=1.",
                  claim.rank, holder.description, describe_claimant(claim)),
      {claim.rank});
}

std::optional<Error> JobGuard::late_objection(const std::string& key, const Claim& claim,
                                              const Round& round) const {
  const auto found = holders_.find(key);
  if (found == holders_.end() || std::ssize(found->second) <= most_watched_ranks) return std::nullopt;
  return objection(key, claim, round, [](ClientId) { return true; });
}

TimePoint JobGuard::earliest_end(const std::string& key, const Round& round) const {
  const bool has_others = round.claims_of(host_) < std::ssize(round.claims());
  return guards(key) && has_others ? settled_ : TimePoint();
}

bool JobGuard::record(const std::string& key, const Round& round) {
  if (!guards(key) || round.claims_of(host_) == 0) return false;
  std::vector<Holder> holders(round.claims().size());
  for (const auto& [client, claim] : round.claims()) {
    holders[claim.rank] = {client, claim.process, describe_claimant(claim)};
  }
  holders_[key] = std::move(holders);
  return std::ssize(round.claims()) <= most_watched_ranks;
}

bool JobGuard::is_known(std::uint64_t process) const {
  return process == host_ || std::ranges::any_of(holders_, [process](const auto& entry) {
           return std::ranges::count(entry.second, process, &Holder::process) > 0;
         });
}

}  // namespace collectives::detail
