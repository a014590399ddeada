// What each rank says about where it runs, and what all of them conclude from that.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/config.h"
#include "base/limits.h"

namespace collectives::detail {

struct Identity {
  int pid = 0;
  std::string host_name{};
  /// Equal for ranks under one kernel, which compete for its cores.
  std::string machine{};
  /// Equal for ranks that share loopback and abstract Unix sockets.
  std::string network{};
  /// Equal for ranks that count as one host. The host name plays no part: containers share those.
  std::string host{};
  /// The affinity mask, as bytes.
  std::string cores{};
  std::vector<CpuQuota> quotas{};
  /// Where other machines can reach it, best first. Empty if it cannot tell, as after reaching the store
  /// over loopback.
  std::vector<std::string> addresses{};
  /// The address at which it reached the store, unless that was loopback.
  std::string store_address{};
  std::string note{};
};

/// Fills in what does not depend on the store. Throws invalid_argument for a bad interface name.
Identity identify_self(const Config& config);
/// Adds what the two ends of the connection to the store reveal.
void add_route(Identity& identity, const std::string& own_address, const std::string& store_address);

std::string encode_identity(const Identity& identity);
Identity decode_identity(std::string_view bytes);

/// Each rank's host, or other `place`, numbered in the order of their lowest ranks.
std::vector<int> number_hosts(std::span<const Identity> ranks,
                              std::string Identity::* place = &Identity::host);
/// Each rank's address, all in one family. Throws `unavailable` when there is no such choice.
std::vector<std::string> choose_addresses(std::span<const Identity> ranks);
/// Whether `machine` has more ranks than the union of their affinity masks has cores, or than a CPU quota
/// that they share.
bool is_crowded(std::span<const Identity> ranks, std::string_view machine);

}  // namespace collectives::detail
