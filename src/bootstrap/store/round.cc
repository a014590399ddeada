#include "bootstrap/store/round.h"

#include <algorithm>

#include "base/text.h"

namespace collectives::detail {
namespace {

using Claims = std::vector<const Claim*>;

/// Keeps a message readable when thousands of ranks are wrong.
constexpr std::size_t most_described = 8;

template <class Key>
void count_down(std::map<Key, int>& counts, const Key& key) {
  if (--counts[key] == 0) counts.erase(key);
}

std::vector<int> ranks_of(const Claims& claims) {
  std::vector<int> ranks;
  for (const Claim* claim : claims) ranks.push_back(claim->rank);
  return ranks;
}

std::string processes_of(const Claims& claims) {
  std::string text;
  for (std::size_t index = 0; index < std::min(claims.size(), most_described); ++index) {
    text += (index == 0 ? "" : ", ") + describe_claimant(*claims[index]);
  }
  return claims.size() > most_described ? text + ", ..." : text;
}

struct Findings {
  std::string text;
  std::vector<int> culprits;

  void start(std::string_view heading) { text += fmt::format("{}{}", text.empty() ? "" : "\n", heading); }

  /// Blames all but the largest side, or nobody when no side is the largest.
  void compare(std::string_view what, const std::map<std::string, Claims>& sides) {
    if (sides.size() == 1) return;
    const auto votes = [](const auto& side) { return side.second.size(); };
    const std::size_t most = votes(*std::ranges::max_element(sides, {}, votes));
    const bool tie = std::ranges::count(sides, most, votes) > 1;
    start(fmt::format("the ranks disagree on the {}", what));
    for (const auto& [value, claims] : sides) {
      const std::vector<int> ranks = ranks_of(claims);
      const bool majority = !tie && claims.size() == most;
      text += fmt::format("\n  {}{}: {}", format_ranks(ranks),
                          majority ? "" : " (" + processes_of(claims) + ")", value);
      if (!tie && !majority) culprits.insert(culprits.end(), ranks.begin(), ranks.end());
    }
  }

  void find_duplicates(const std::map<int, Claims>& by_rank) {
    std::size_t described = 0;
    for (const auto& [rank, claims] : by_rank) {
      if (claims.size() == 1) continue;
      culprits.push_back(rank);
      if (++described > most_described) continue;
      start(fmt::format("{} processes claim rank {}: {}", claims.size(), rank, processes_of(claims)));
    }
  }
};

}  // namespace

void Round::add(ClientId client, Claim claim) {
  ++ranks_[claim.rank];
  ++sizes_[claim.size];
  ++versions_[claim.library_version];
  ++processes_[claim.process];
  claims_.emplace(client, std::move(claim));
}

void Round::remove(ClientId client) {
  const Claim& claim = claims_.at(client);
  count_down(ranks_, claim.rank);
  count_down(sizes_, claim.size);
  count_down(versions_, claim.library_version);
  count_down(processes_, claim.process);
  claims_.erase(client);
}

std::vector<ClientId> Round::clients() const {
  std::vector<ClientId> clients;
  clients.reserve(claims_.size());
  for (const auto& entry : claims_) clients.push_back(entry.first);
  return clients;
}

int Round::claims_of(std::uint64_t process) const {
  const auto found = processes_.find(process);
  return found == processes_.end() ? 0 : found->second;
}

bool Round::agreed() const noexcept {
  return ranks_.size() == claims_.size() && sizes_.size() <= 1 && versions_.size() <= 1;
}

bool Round::full() const noexcept { return !empty() && std::ssize(ranks_) == sizes_.rbegin()->first; }

std::vector<std::string> Round::payloads() const {
  std::vector<std::string> payloads(claims_.size());
  for (const auto& [client, claim] : claims_) payloads[static_cast<std::size_t>(claim.rank)] = claim.payload;
  return payloads;
}

Error Round::failure() const {
  if (agreed()) {
    const int size = sizes_.begin()->first;
    std::vector<int> missing;
    for (int rank = 0; rank < size; ++rank) {
      if (!ranks_.contains(rank)) missing.push_back(rank);
    }
    return {
        ErrorCode::timeout,
        fmt::format("{} did not arrive in time ({} of {} did)", format_ranks(missing), ranks_.size(), size),
        missing};
  }

  std::map<int, Claims> by_rank;
  for (const auto& [client, claim] : claims_) by_rank[claim.rank].push_back(&claim);
  std::map<std::string, Claims> by_size;
  std::map<std::string, Claims> by_version;
  for (const auto& [rank, claims] : by_rank) {
    for (const Claim* claim : claims) {
      by_size[fmt::format("size {}", claim->size)].push_back(claim);
      by_version["version " + claim->library_version].push_back(claim);
    }
  }
  Findings findings;
  findings.compare("library version", by_version);
  findings.compare("world size", by_size);
  findings.find_duplicates(by_rank);
  return {ErrorCode::contract_violation, findings.text, findings.culprits};
}

}  // namespace collectives::detail
