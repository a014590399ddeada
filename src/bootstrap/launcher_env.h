// Who this process is and where the store is, according to whatever launched it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/config.h"
#include "bootstrap/store/client.h"

namespace collectives::detail {

enum class StoreHost {
  rank_zero,  ///< Rank 0 listens at the address.
  launcher,   ///< `collectives run` listens there.
  torchrun,   ///< torchrun's own store listens there, and rank 0 publishes ours in it.
};

/// The defaults describe a world of one, which needs no store.
struct LaunchInfo {
  int rank = 0;
  int size = 1;
  std::optional<int> local_rank{};
  /// Whether every rank is known to be on this machine. The store's address is then local.
  bool one_host = false;
  StoreHost store_host = StoreHost::rank_zero;
  StoreAddress store{};
  /// Whether the user gave the store's port, and so may have given it to another job too.
  bool port_is_given = false;
  /// The launcher's name for the job, if it has one. Ranks of different jobs never meet, even at one store.
  std::string job{};
};

using Environment = std::function<std::optional<std::string>(const char*)>;

/// Throws invalid_argument, naming the variable that is missing or bad, or two launchers that disagree.
LaunchInfo read_launch(const Environment& environment = environment_variable);
/// The same for a newcomer, which needs none of the variables. Its rank is negative if it has none.
LaunchInfo read_newcomers_launch(const Environment& environment = environment_variable);
/// "host:port" or "[ipv6]:port", which the user gave as `what`. Throws invalid_argument.
StoreAddress parse_store_address(std::string_view what, std::string_view text);
/// The same for a list with commas.
std::vector<StoreAddress> parse_store_addresses(std::string_view what, std::string_view text);
/// For "host:port" or "[ipv6]:port". Throws invalid_argument.
LaunchInfo launch_at(int rank, int size, std::string_view address);
void check_rank(int rank, int size);

/// The first name in a compressed list of Slurm's: "gpu01" for "gpu[01-04,07],cpu3".
std::string first_slurm_host(std::string_view list);

}  // namespace collectives::detail
