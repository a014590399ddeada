// How much of the machine this process may use: its affinity mask, and the limits of its control group
// (version 1 or 2) and of that group's parents. `root` is the folder that holds proc/ and sys/.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace collectives::detail {

/// `collectives run` sets it to a rank's part of a CPU quota that the node's ranks share.
inline constexpr const char* launcher_cores_variable = "COLLECTIVES_LAUNCHER_CORES";

/// The CPU time that all processes of one control group may use together.
struct CpuQuota {
  /// Rounded up, so that threads can use all of the quota.
  int cores() const noexcept { return static_cast<int>((millicores + 999) / 1000); }

  /// Equal in all processes under that group, even in different containers, and in no others.
  std::uint64_t group = 0;
  std::int64_t millicores = 0;
};

/// The tightest comes first.
std::vector<CpuQuota> cpu_quotas(const std::string& root = "");
/// The CPUs that this thread may run on, a bit for each, without trailing zero bytes.
std::string affinity_mask();
int count_cpus(std::string_view mask) noexcept;

/// How many threads this process can keep busy. At least 1.
int usable_cores(const std::string& root = "");
/// The bytes that this process could still get without swapping or passing a limit. File cache counts as
/// free.
std::size_t available_memory(const std::string& root = "");

/// The number that follows the word `label` in one of the kernel's lists, such as /proc/meminfo.
std::optional<std::int64_t> read_labelled_number(const std::string& path, std::string_view label);

}  // namespace collectives::detail
