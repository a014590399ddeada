#include "base/limits.h"

#include <sched.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <bit>
#include <fstream>
#include <iterator>
#include <limits>
#include <sstream>

#include "base/config.h"
#include "base/hash.h"
#include "base/text.h"

namespace collectives::detail {
namespace {

constexpr std::int64_t unlimited = std::numeric_limits<std::int64_t>::max();

std::vector<std::string> words_of(std::istream&& text) {
  return {std::istream_iterator<std::string>(text), {}};
}

/// Nothing if the file or the word is missing, or says that there is no limit: "max" or -1.
std::optional<std::int64_t> read_amount(const std::string& path, std::size_t word = 0) {
  const std::vector<std::string> words = words_of(std::ifstream(path));
  const auto amount = word < words.size() ? parse_integer(words[word]) : std::nullopt;
  return amount >= 0 ? amount : std::nullopt;
}

bool is_listed(const std::string& item, const std::string& comma_list) {
  return ("," + comma_list + ",").find("," + item + ",") != std::string::npos;
}

struct Cgroup {
  bool is_v1 = false;
  std::string path;
};

/// A controller that no version 1 hierarchy has belongs to the version 2 one.
Cgroup own_cgroup(const std::string& root, const std::string& controller) {
  Cgroup own;
  std::ifstream lines(root + "/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    if (is_listed(controller, controllers)) return {true, path};
    if (controllers.empty()) own.path = path;
  }
  return own;
}

/// The folders of this process's group and of its parents, as far up as they are mounted.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  const Cgroup own = own_cgroup(root, controller);
  std::vector<std::string> folders;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; folders.empty() && std::getline(mounts, line);) {
    // The fourth and fifth words are the mounted group and its folder. "-", type, source and options end it.
    const std::vector<std::string> words = words_of(std::istringstream(line));
    if (words.size() < 10) continue;
    const std::string& type = words[words.size() - 3];
    if (own.is_v1 ? type != "cgroup" || !is_listed(controller, words.back()) : type != "cgroup2") continue;
    const std::string mount = root + words[4];
    const std::string top = words[3] == "/" ? "" : words[3];
    // A container's mount starts at its own group, whatever path /proc gives for that.
    const bool is_below = own.path.starts_with(top + "/") && !own.path.starts_with("/..");
    for (std::string path = is_below ? own.path.substr(top.size()) : ""; path.size() > 1;
         path.erase(path.rfind('/'))) {
      folders.push_back(mount + path);
    }
    folders.push_back(mount);
  }
  return folders;
}

std::optional<std::int64_t> read_millicores(const std::string& folder) {
  auto time = read_amount(folder + "/cpu.max");
  auto period = read_amount(folder + "/cpu.max", 1);
  if (!period) {
    time = read_amount(folder + "/cpu.cfs_quota_us");
    period = read_amount(folder + "/cpu.cfs_period_us");
  }
  if (!time || period <= 0) return std::nullopt;
  // The upper bound keeps CpuQuota::cores() within an int.
  return static_cast<std::int64_t>(
      std::clamp(1000 * static_cast<double>(*time) / static_cast<double>(*period), 1.0, 1e9));
}

/// What is left under the limits of one group. Each version's files are missing in the other.
std::int64_t memory_left_in(const std::string& folder) {
  const auto statistic = [&](std::string_view label) {
    return read_labelled_number(folder + "/memory.stat", label);
  };
  // In version 1 the hierarchical limit includes the parents that a container cannot see.
  std::int64_t limit = statistic("hierarchical_memory_limit").value_or(unlimited);
  for (const char* file : {"/memory.max", "/memory.high", "/memory.limit_in_bytes"}) {
    limit = std::min(limit, read_amount(folder + file).value_or(unlimited));
  }
  const auto v1_usage = read_amount(folder + "/memory.usage_in_bytes");
  std::int64_t used = v1_usage ? *v1_usage : read_amount(folder + "/memory.current").value_or(0);
  for (const std::string cache : {"active_file", "inactive_file"}) {
    used -= statistic(v1_usage ? "total_" + cache : cache).value_or(0);
  }
  return limit - std::clamp<std::int64_t>(used, 0, limit);
}

}  // namespace

std::vector<CpuQuota> cpu_quotas(const std::string& root) {
  std::string machine;
  std::ifstream(root + "/proc/sys/kernel/random/boot_id") >> machine;
  std::vector<CpuQuota> quotas;
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    struct stat status{};
    const auto millicores = read_millicores(folder);
    if (!millicores || ::stat(folder.c_str(), &status) != 0) continue;
    quotas.push_back({hash_text(machine, mix(status.st_dev, status.st_ino)), *millicores});
  }
  std::ranges::stable_sort(quotas, {}, &CpuQuota::millicores);
  return quotas;
}

std::string affinity_mask() {
  std::array<cpu_set_t, 8> sets{};  // 8,192 cores, the most that Linux supports
  if (::sched_getaffinity(0, sizeof sets, sets.data()) != 0) return {};
  std::string mask(reinterpret_cast<const char*>(sets.data()), sizeof sets);
  mask.erase(mask.find_last_not_of('\0') + 1);
  return mask;
}

int count_cpus(std::string_view mask) noexcept {
  int count = 0;
  for (const char byte : mask) count += std::popcount(static_cast<unsigned char>(byte));
  return count;
}

int usable_cores(const std::string& root) {
  std::int64_t cores = count_cpus(affinity_mask());
  for (const CpuQuota& quota : cpu_quotas(root)) cores = std::min<std::int64_t>(cores, quota.cores());
  if (const auto share = environment_variable(launcher_cores_variable)) {
    cores =
        std::min(cores, parse_in_range(launcher_cores_variable, *share, 1, std::numeric_limits<int>::max()));
  }
  return std::max(static_cast<int>(cores), 1);
}

std::size_t available_memory(const std::string& root) {
  std::int64_t bytes = read_labelled_number(root + "/proc/meminfo", "MemAvailable:").value_or(0) * 1024;
  for (const std::string& folder : cgroup_folders(root, "memory")) {
    bytes = std::min(bytes, memory_left_in(folder));
  }
  return static_cast<std::size_t>(bytes);
}

std::optional<std::int64_t> read_labelled_number(const std::string& path, std::string_view label) {
  const std::vector<std::string> words = words_of(std::ifstream(path));
  const auto found = std::ranges::find(words, label);
  return words.end() - found >= 2 ? parse_integer(found[1]) : std::nullopt;
}

}  // namespace collectives::detail
