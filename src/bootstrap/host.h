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
  /// Where other machines may reach it.
  std::vector<std::string> addresses{};
  /// Whether the first of them is known to be the best. It is not after reaching the store over loopback.
  std::uint8_t knows_best_address = 0;
  /// Whether no other address may be used.
  std::uint8_t user_chose_interfaces = 0;
  /// The address at which it reached the store, unless that was loopback.
  std::string store_address{};
  /// The ports of its two TCP listeners, of which the world uses one.
  std::uint16_t loopback_port = 0;
  std::uint16_t network_port = 0;
  std::string local_socket{};
  std::string note{};
  int world_rank = 0;
  /// See RankInfo.
  int original_rank = 0;
  /// Negative if its launcher gave it none.
  int local_rank = -1;
  /// Whether the job's first store would go with it: it hosts that store, or shares a machine with the
  /// launcher that does.
  std::uint8_t is_at_store = 0;
  /// See tell_launcher().
  std::string launcher_socket{};
};

/// Fills in what the system and the configuration say.
Identity identify_self(const Config& config);

std::string encode_identity(const Identity& identity);
Identity decode_identity(std::string_view bytes);

/// Each rank's host, or other `place`, numbered in the order of their lowest ranks.
std::vector<int> number_hosts(std::span<const Identity> ranks,
                              std::string Identity::* place = &Identity::host);
bool is_one_network(std::span<const Identity> ranks);
/// Whether `machine` has more ranks than the union of their affinity masks has cores, or than a CPU quota
/// that they share.
bool is_crowded(std::span<const Identity> ranks, std::string_view machine);

}  // namespace collectives::detail
