#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "bootstrap/store/protocol.h"

namespace collectives::detail {

/// Names a connection. Later connections have greater numbers.
using ClientId = std::uint64_t;

/// The claims collected so far for one rendezvous. Adding and asking take logarithmic time.
class Round {
 public:
  /// The claim's rank must be less than its size.
  void add(ClientId client, Claim claim);
  void remove(ClientId client);

  bool empty() const noexcept { return claims_.empty(); }
  const std::map<ClientId, Claim>& claims() const noexcept { return claims_; }
  std::vector<ClientId> clients() const;
  /// How many of the claims come from that Claim::process.
  int claims_of(std::uint64_t process) const;
  /// Whether all claim different ranks, one size and one version.
  bool agreed() const noexcept;
  /// Whether every rank of the largest size is claimed.
  bool full() const noexcept;

  /// By rank. The round must be full and agreed.
  std::vector<std::string> payloads() const;
  /// Why the round cannot succeed as it stands: a disagreement, or else the ranks that are missing.
  Error failure() const;

 private:
  std::map<ClientId, Claim> claims_;
  // How many claims have each value.
  std::map<int, int> ranks_;
  std::map<int, int> sizes_;
  std::map<std::string, int> versions_;
  std::map<std::uint64_t, int> processes_;
};

}  // namespace collectives::detail
