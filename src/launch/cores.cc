#include "launch/cores.h"

#include <fmt/core.h>
#include <sched.h>

#include <fstream>
#include <map>
#include <utility>

namespace collectives::detail {
namespace {

/// The first number in one of a CPU's topology files.
int read_topology(int cpu, const char* file, int fallback) {
  std::ifstream stream(fmt::format("/sys/devices/system/cpu/cpu{}/topology/{}", cpu, file));
  int value = 0;
  return stream >> value ? value : fallback;
}

std::vector<CpuList> divide_among(const std::vector<CpuList>& units, std::size_t ranks) {
  if (units.size() < ranks) return {};
  std::vector<CpuList> shares(ranks);
  for (std::size_t unit = 0; unit < units.size(); ++unit) {
    CpuList& share = shares[unit * ranks / units.size()];
    share.insert(share.end(), units[unit].begin(), units[unit].end());
  }
  return shares;
}

}  // namespace

std::vector<CpuList> allowed_cores() {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {};
  std::map<std::pair<int, int>, CpuList> by_place;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const int socket = read_topology(cpu, "physical_package_id", 0);
    const int first_sibling = read_topology(cpu, "thread_siblings_list", cpu);
    by_place[{socket, first_sibling}].push_back(cpu);
  }
  std::vector<CpuList> cores;
  cores.reserve(by_place.size());
  for (auto& [place, cpus] : by_place) cores.push_back(std::move(cpus));
  return cores;
}

std::vector<CpuList> share_cores(const std::vector<CpuList>& cores, int ranks) {
  const auto count = static_cast<std::size_t>(ranks);
  if (cores.size() >= count) return divide_among(cores, count);
  std::vector<CpuList> single_cpus;
  for (const CpuList& core : cores) {
    for (const int cpu : core) single_cpus.push_back({cpu});
  }
  return divide_among(single_cpus, count);
}

}  // namespace collectives::detail
