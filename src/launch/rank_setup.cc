#include "launch/rank_setup.h"

#include <unistd.h>

#include <cstring>

#include "base/limits.h"

namespace collectives::detail {

std::vector<std::string> environment_with(const EnvironmentChanges& changes) {
  std::vector<std::string> entries;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (!changes.contains(std::string(*entry, std::strcspn(*entry, "=")))) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : changes) {
    if (value) entries.push_back(name + "=" + *value);
  }
  return entries;
}

RankSetup::RankSetup(const JobSpec& spec, const Nodes& nodes, std::string token)
    : spec_(spec), nodes_(nodes), token_(std::move(token)) {
  if (!spec.bind) return;
  shares_ = share_cores(allowed_cores(), spec.ranks);
  // Under a quota the ranks still spread over all cores, since other containers would pick the same few.
  if (const int usable = usable_cores(); usable < count_cpus(affinity_mask()))
    quota_ = std::max(usable / spec.ranks, 1);
}

EnvironmentChanges RankSetup::variables(int local_rank) const {
  const std::string rank = std::to_string(nodes_.first_rank() + local_rank);
  const std::string world_size = std::to_string(nodes_.world_size());
  const std::string port = std::to_string(nodes_.store_port());
  EnvironmentChanges variables{
      {"RANK", rank},
      {"WORLD_SIZE", world_size},
      {"GROUP_RANK", std::to_string(spec_.node_rank)},
      {"GROUP_WORLD_SIZE", std::to_string(spec_.nodes)},
      {"ROLE_RANK", rank},
      {"ROLE_WORLD_SIZE", world_size},
      {"MASTER_ADDR", nodes_.master_address()},
      {"MASTER_PORT", port},
      {"COLLECTIVES_LAUNCHER_STORE", port},
      {"TORCHELASTIC_USE_AGENT_STORE", std::nullopt},
  };
  // Only the job knows these.
  if (!spec_.join.empty()) {
    for (auto& [name, value] : variables) value.reset();
  }
  variables["LOCAL_RANK"] = std::to_string(local_rank);
  variables["LOCAL_WORLD_SIZE"] = std::to_string(spec_.ranks);
  variables[launcher_replacements_variable] =
      spec_.keep_going ? std::optional(std::to_string(spec_.max_replacements)) : std::nullopt;
  if (!token_.empty()) variables["COLLECTIVES_TOKEN"] = token_;
  if (quota_ != 0) variables[launcher_cores_variable] = std::to_string(quota_);
  return variables;
}

ProcessSpec RankSetup::describe(int local_rank, bool is_newcomer, const std::string& socket) const {
  const int rank = nodes_.first_rank() + local_rank;
  EnvironmentChanges changes = spec_.environment ? spec_.environment(rank) : EnvironmentChanges();
  changes.merge(variables(local_rank));
  changes.emplace("COLLECTIVES_JOIN", is_newcomer ? std::optional(nodes_.where_to_join()) : std::nullopt);
  changes.emplace("COLLECTIVES_LAUNCHER_SOCKET", socket.empty() ? std::nullopt : std::optional(socket));
  ProcessSpec process{.environment = environment_with(changes),
                      .reads_stdin = rank == 0 && !is_newcomer && spec_.output != OutputMode::capture};
  if (!shares_.empty()) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (const int cpu : shares_[local_rank]) CPU_SET(cpu, &cores);
    process.cores = cores;
  }
  return process;
}

}  // namespace collectives::detail
