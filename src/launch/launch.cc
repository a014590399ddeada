#include "launch/launch.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "base/config.h"
#include "base/errors.h"
#include "base/limits.h"
#include "base/text.h"
#include "launch/cores.h"
#include "launch/output.h"
#include "launch/supervisor.h"

namespace collectives::detail {
namespace {

void check(const JobSpec& spec) {
  if (spec.command.empty()) throw_invalid("there is no program to run");
  if (spec.ranks < 1 || spec.ranks > most_local_ranks) {
    throw_invalid("cannot start {} ranks; the number must be from 1 to {}", spec.ranks, most_local_ranks);
  }
  if (spec.node_rank < 0 || spec.node_rank >= spec.nodes) {
    throw_invalid("the node rank is {}, but must be from 0 to {}", spec.node_rank, spec.nodes - 1);
  }
  if (spec.master_address.empty() || spec.master_address.find_first_of("[]/ ") != std::string::npos ||
      std::ranges::count(spec.master_address, ':') == 1) {
    throw_invalid("the master address is {}, but must be a host name or an IP address, without a port",
                  quote(spec.master_address));
  }
  if (spec.nodes > 1 && spec.master_port == 0) {
    throw_invalid("a job of {} nodes needs a master port from 1 to 65535", spec.nodes);
  }
}

EnvironmentChanges launcher_variables(const JobSpec& spec, const Nodes& nodes, const Config& config,
                                      int local_rank) {
  const std::string rank = std::to_string(nodes.first_rank() + local_rank);
  const std::string world_size = std::to_string(nodes.world_size());
  const std::string port = std::to_string(nodes.store_port());
  EnvironmentChanges variables{
      {"RANK", rank},
      {"WORLD_SIZE", world_size},
      {"LOCAL_RANK", std::to_string(local_rank)},
      {"LOCAL_WORLD_SIZE", std::to_string(spec.ranks)},
      {"GROUP_RANK", std::to_string(spec.node_rank)},
      {"GROUP_WORLD_SIZE", std::to_string(spec.nodes)},
      {"ROLE_RANK", rank},
      {"ROLE_WORLD_SIZE", world_size},
      // The store of a one-node job listens on loopback alone, whatever name was given for this host.
      {"MASTER_ADDR", spec.nodes > 1 ? spec.master_address : "127.0.0.1"},
      {"MASTER_PORT", port},
      {"COLLECTIVES_LAUNCHER_STORE", port},
      {"TORCHELASTIC_USE_AGENT_STORE", std::nullopt},
  };
  if (!config.token.empty()) variables["COLLECTIVES_TOKEN"] = config.token;
  return variables;
}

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

std::vector<ProcessSpec> describe_processes(const JobSpec& spec, const Nodes& nodes, const Config& config) {
  const auto shares = spec.bind ? share_cores(allowed_cores(), spec.ranks) : std::vector<CpuList>();
  // Under a quota the ranks still spread over all cores, since other containers would pick the same few.
  const int usable = usable_cores();
  const bool shares_quota = spec.bind && usable < count_cpus(affinity_mask());
  std::vector<ProcessSpec> processes;
  for (int local_rank = 0; local_rank < spec.ranks; ++local_rank) {
    const int rank = nodes.first_rank() + local_rank;
    EnvironmentChanges changes = spec.environment ? spec.environment(rank) : EnvironmentChanges();
    changes.merge(launcher_variables(spec, nodes, config, local_rank));
    if (shares_quota)
      changes.emplace(launcher_cores_variable, std::to_string(std::max(usable / spec.ranks, 1)));
    ProcessSpec process{.environment = environment_with(changes),
                        .reads_stdin = rank == 0 && spec.output != OutputMode::capture};
    if (!shares.empty()) {
      cpu_set_t cores;
      CPU_ZERO(&cores);
      for (const int cpu : shares[processes.size()]) CPU_SET(cpu, &cores);
      process.cores = cores;
    }
    processes.push_back(std::move(process));
  }
  return processes;
}

}  // namespace

JobResult run_job(const JobSpec& spec) {
  check(spec);
  Config config = Config::from_environment();
  if (spec.nodes == 1 && config.token.empty()) config.token = random_hex(16);

  Nodes nodes(spec, config);
  std::vector<ProcessSpec> processes = describe_processes(spec, nodes, config);
  OutputRelay output(spec.output, nodes.first_rank(), processes);
  JobResult result;
  {
    // Signals act as usual again before the last of the output is written, which may block.
    const auto signals = spec.forward_signals ? std::make_unique<SignalFd>() : nullptr;
    Reaper reaper(spec.command, spec.directory, std::move(processes));
    output.start();
    result = supervise(spec, reaper, nodes, signals.get());
  }
  std::vector<std::string> captured = output.finish();
  for (std::size_t index = 0; index < captured.size(); ++index) {
    result.ranks[index].output = std::move(captured[index]);
  }
  return result;
}

std::string describe_end(const RankResult& rank) {
  if (rank.signal == 0) return fmt::format("exited with status {}", rank.exit_status);
  const char* meaning = ::sigdescr_np(rank.signal);
  return fmt::format("was killed by {} (signal {}{}{})", signal_name(rank.signal), rank.signal,
                     meaning != nullptr ? ", " : "", meaning != nullptr ? meaning : "");
}

std::string this_program() {
  // The real path gives the new process our name, but only the link works once the file is replaced.
  const char* link = "/proc/self/exe";
  std::error_code error;
  const std::filesystem::path path = std::filesystem::read_symlink(link, error);
  return !error && std::filesystem::exists(path, error) ? path.string() : link;
}

}  // namespace collectives::detail
