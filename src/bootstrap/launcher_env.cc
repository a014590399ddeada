#include "bootstrap/launcher_env.h"

#include <unistd.h>

#include <algorithm>
#include <limits>
#include <ranges>
#include <vector>

#include "base/errors.h"
#include "base/text.h"
#include "bootstrap/process_tree.h"
#include "bootstrap/store/protocol.h"
#include "net/address.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

constexpr auto most_ranks = static_cast<int>(StoreLimits().connections);

struct Launcher {
  const char* name;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

constexpr Launcher torchrun{"torchrun, `collectives run` or a script", "RANK", "WORLD_SIZE", "LOCAL_RANK",
                            "LOCAL_WORLD_SIZE"};
constexpr Launcher open_mpi{"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                            "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr Launcher mpich{"MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
constexpr Launcher slurm{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
                         "SLURM_STEP_TASKS_PER_NODE"};

/// FNV-1a, which unlike std::hash is the same in every build.
std::uint64_t stable_hash(std::string_view text) {
  std::uint64_t hash = 0xCBF2'9CE4'8422'2325;
  for (const char letter : text) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100'0000'01B3;
  return hash;
}

std::string_view without_brackets(std::string_view host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

void set_tcp_store(LaunchInfo& launch, std::string_view host, std::uint16_t port) {
  launch.store = {.host = std::string(without_brackets(host)), .port = port};
  if ((launch.one_host || is_loopback(launch.store.host)) && launch.store.host != "::1")
    launch.store.host = "localhost";
}

/// For a port that the user gave as `what`.
void set_given_store(LaunchInfo& launch, std::string_view host, std::string_view what,
                     std::string_view port) {
  set_tcp_store(launch, host, static_cast<std::uint16_t>(parse_in_range(what, port, 1, 65535)));
  launch.port_is_given = true;
}

class LaunchReader {
 public:
  explicit LaunchReader(const Environment& environment) : get_(environment) {}

  LaunchInfo read() const {
    const std::vector<const Launcher*> launchers = detect();
    if (launchers.empty()) return {};
    const Launcher* launcher = launchers.front();
    LaunchInfo launch;
    launch.size = number(launcher->size, launcher->rank, 1, most_ranks);
    launch.rank = number(launcher->rank, launcher->size, 0, launch.size - 1);
    if (get_(launcher->local_rank)) {
      launch.local_rank = number(launcher->local_rank, launcher->rank, 0, most_ranks - 1);
    }
    launch.one_host = get_(launcher->local_size) == std::to_string(launch.size);
    if (launch.size == 1) {
      for (const Launcher* other : launchers) check_world_of_one(*launcher, *other);
      find_store_if_given(launch);  // in case the world grows
      return launch;
    }
    if (launcher == &torchrun) {
      find_torchrun_store(launch);
    } else if (launcher == &slurm) {
      find_slurm_store(launch);
    } else {
      find_mpi_store(launch, *launcher);
    }
    if (launch.store_host == StoreHost::rank_zero) launch.job = job_name(launchers, launch.size);
    return launch;
  }

  LaunchInfo read_for_newcomer() const {
    if (const std::optional<LaunchInfo> launch = read_if_whole(); launch && launch->size > 1) return *launch;
    const auto hint = [this](const char* name) {
      const std::int64_t value = parse_integer(get_(name).value_or("")).value_or(-1);
      return value >= 0 && value < most_ranks ? static_cast<int>(value) : -1;
    };
    LaunchInfo launch{.rank = hint(torchrun.size) == 1 ? -1 : hint(torchrun.rank),
                      .local_rank = hint(torchrun.local_rank)};
    find_store_if_given(launch);
    return launch;
  }

 private:
  /// A newcomer's rank may lie past the world's size, or it may have only some of the variables.
  std::optional<LaunchInfo> read_if_whole() const {
    try {
      return read();
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  void find_store_if_given(LaunchInfo& launch) const {
    const std::int64_t port = parse_integer(get_("MASTER_PORT").value_or("")).value_or(0);
    if (get_("MASTER_ADDR") && port >= 1 && port <= 65535) find_torchrun_store(launch);
  }

  /// A batch script has SLURM_PROCID too, without being a task of srun's.
  bool in_slurm_step() const { return get_(slurm.size) || get_("SLURM_STEP_NODELIST"); }

  /// `srun --pty bash` gives task 0 a terminal, and the shells of the other tasks end at once. The variables
  /// are the same under `srun --pty ./train`, and for the steps that such a shell starts.
  bool in_slurm_shell() const {
    if (!in_slurm_step() || !get_("SLURM_PTY_PORT") || get_(slurm.rank) != "0") return false;
    return !is_scripted_by(static_cast<int>(parse_integer(get_("SLURM_TASK_PID").value_or("")).value_or(0)));
  }

  /// An inner launcher inherits the outer one's variables. The one that is usually the inner comes first.
  std::vector<const Launcher*> detect() const {
    // srun sets PMI_RANK itself when its PMI plugin is on.
    const bool pmi_is_sruns = in_slurm_step() && !get_(mpich.local_rank) &&
                              get_(mpich.rank) == get_(slurm.rank) && get_(mpich.size) == get_(slurm.size);
    std::vector<const Launcher*> found;
    if (get_(torchrun.rank)) found.push_back(&torchrun);
    if (get_(open_mpi.rank)) found.push_back(&open_mpi);
    if (get_(mpich.rank) && !pmi_is_sruns) found.push_back(&mpich);
    if (in_slurm_step() && !in_slurm_shell()) found.push_back(&slurm);
    if (!found.empty() || in_slurm_step()) return found;

    for (const Launcher* launcher : {&torchrun, &open_mpi, &mpich}) {
      for (const char* name : {launcher->size, launcher->local_rank}) {
        if (get_(name)) throw_missing(launcher->rank, name);
      }
    }
    for (const char* name : {"MASTER_ADDR", "MASTER_PORT"}) {
      if (get_(name)) throw_missing(torchrun.rank, name);
    }
    return {};
  }

  /// Whether a rank of `outer` ran the launcher `inner`: some ancestor is that rank, and lacks a variable
  /// that only the launcher sets. RANK is no such variable, since images and profiles export it.
  bool was_started_inside(const Launcher& inner, const Launcher& outer) const {
    const auto marks = &inner == &torchrun ? std::vector{"TORCHELASTIC_RUN_ID", "COLLECTIVES_LAUNCHER_STORE"}
                                           : std::vector{inner.size};
    for (auto& ancestor : ancestor_environments()) {
      const auto has_ours = [&](const char* name) { return ancestor[name] == get_(name).value_or(""); };
      if (has_ours(outer.rank) && has_ours(outer.size) && !std::ranges::all_of(marks, has_ours)) return true;
    }
    return false;
  }

  /// A wrong choice of launcher fails at the rendezvous, except in a world of one, which meets nobody.
  void check_world_of_one(const Launcher& chosen, const Launcher& other) const {
    const std::int64_t size = parse_integer(get_(other.size).value_or("")).value_or(1);
    if (size <= 1 || was_started_inside(chosen, other)) return;
    throw_invalid(
        "two launchers disagree: {} is 1 (as {} sets it), but {} is {} (as {} sets it). For one world of {} "
        "ranks, unset {} and {}. For {} worlds of one, start each with `collectives run -n 1 --`.",
        chosen.size, chosen.name, other.size, size, other.name, size, chosen.rank, chosen.size, size);
  }

  /// The same on all hosts. Empty if no launcher that has a name for its job started all the ranks.
  std::string job_name(const std::vector<const Launcher*>& launchers, int size) const {
    for (const Launcher* launcher : launchers) {
      if (get_(launcher->size) != std::to_string(size)) continue;
      if (launcher == &open_mpi) return open_mpi_job();
      if (launcher == &slurm && get_("SLURM_JOB_ID")) return slurm_job();
    }
    return {};
  }

  void find_torchrun_store(LaunchInfo& launch) const {
    const std::string host = require("MASTER_ADDR", torchrun.rank);
    const std::string port = require("MASTER_PORT", torchrun.rank);
    set_given_store(launch, host, "MASTER_PORT", port);
    if (get_("COLLECTIVES_LAUNCHER_STORE") == port) {
      launch.store_host = StoreHost::launcher;
      launch.job = "launcher";
    } else if (get_("TORCHELASTIC_USE_AGENT_STORE") == "True") {
      launch.store_host = StoreHost::torchrun;
    }
  }

  void find_mpi_store(LaunchInfo& launch, const Launcher& launcher) const {
    if (const auto host = get_("MASTER_ADDR")) {
      return set_given_store(launch, *host, "MASTER_PORT", require("MASTER_PORT", "MASTER_ADDR"));
    }
    if (const auto port = get_("MASTER_PORT"); port && launch.one_host) {
      return set_given_store(launch, "localhost", "MASTER_PORT", *port);
    }
    const std::string job = &launcher == &open_mpi ? open_mpi_job() : mpich_job();
    if (!launch.one_host || job.empty()) {
      throw_invalid(
          "MASTER_ADDR is not set, and mpirun does not say where rank 0 runs. Pass every rank MASTER_ADDR "
          "(the host of rank 0) and MASTER_PORT (a free port there).");
    }
    // Open MPI 4 has only 16 bits to tell mpiruns apart. The folder's name holds mpirun's whole pid.
    set_local_store(launch, job + "/" + get_("PMIX_SERVER_TMPDIR").value_or(""));
  }

  std::string open_mpi_job() const {
    const std::string job = get_("PMIX_NAMESPACE").value_or(get_("OMPI_MCA_ess_base_jobid").value_or(""));
    return job.empty() ? job : "ompi/" + job;
  }

  std::string mpich_job() const {
    // The other end of PMI_FD is the process that started all of this host's ranks.
    if (get_("PMI_FD")) {
      const int pid = peer_pid(number("PMI_FD", mpich.rank, 0, std::numeric_limits<int>::max()));
      if (pid != 0) return fmt::format("mpich/{}", pid);
    }
    const auto port = get_("PMI_PORT");
    return port ? "mpich/" + *port : "";
  }

  std::string slurm_job() const {
    return fmt::format("slurm/{}.{}", require("SLURM_JOB_ID", slurm.size),
                       get_("SLURM_STEP_ID").value_or("0"));
  }

  void find_slurm_store(LaunchInfo& launch) const {
    const auto host = get_("MASTER_ADDR");
    const auto port = get_("MASTER_PORT");
    const std::string nodes = host ? get_("SLURM_STEP_NODELIST").value_or("")  //
                                   : require("SLURM_STEP_NODELIST", slurm.size);
    if (!nodes.empty() && nodes.find_first_of("[,") == std::string::npos) launch.one_host = true;
    if (port) return set_given_store(launch, host ? *host : first_slurm_host(nodes), "MASTER_PORT", *port);

    if (launch.one_host && !host) return set_local_store(launch, slurm_job());
    // Below 32768, where the kernel starts handing out ports to outgoing connections.
    const auto derived = static_cast<std::uint16_t>(20000 + stable_hash(slurm_job()) % 12000);
    set_tcp_store(launch, host ? *host : first_slurm_host(nodes), derived);
  }

  static void set_local_store(LaunchInfo& launch, std::string_view job) {
    launch.store.local_socket = fmt::format("collectives-store-{}-{:016x}", ::geteuid(), stable_hash(job));
  }

  [[noreturn]] static void throw_missing(const char* name, const char* because) {
    throw_invalid("{} is not set, but {} is. Set all of a launcher's variables, or none for a world of one.",
                  name, because);
  }

  std::string require(const char* name, const char* because) const {
    auto value = get_(name);
    if (!value) throw_missing(name, because);
    return std::move(*value);
  }

  int number(const char* name, const char* because, int least, int most) const {
    return static_cast<int>(parse_in_range(name, require(name, because), least, most));
  }

  const Environment& get_;
};

}  // namespace

LaunchInfo read_launch(const Environment& environment) { return LaunchReader(environment).read(); }

LaunchInfo read_newcomers_launch(const Environment& environment) {
  return LaunchReader(environment).read_for_newcomer();
}

void check_rank(int rank, int size) {
  if (size < 1 || size > most_ranks) {
    throw_invalid("the world size is {}, but must be from 1 to {}", size, most_ranks);
  }
  if (rank < 0 || rank >= size) throw_invalid("the rank is {}, but must be from 0 to {}", rank, size - 1);
}

StoreAddress parse_store_address(std::string_view what, std::string_view text) {
  const std::size_t colon = text.rfind(':');
  const std::string_view host = text.substr(0, colon);
  const std::string_view bare = without_brackets(host);
  if (colon == std::string_view::npos || bare.empty() ||
      bare.find_first_of("[]/ ") != std::string_view::npos || (is_ipv6(host) && bare == host)) {
    throw_invalid(R"({} is {}, but must be "host:port" or "[ipv6]:port")", what, quote(text));
  }
  LaunchInfo launch;
  set_given_store(launch, host, "the port of " + quote(text), text.substr(colon + 1));
  return launch.store;
}

std::vector<StoreAddress> parse_store_addresses(std::string_view what, std::string_view text) {
  std::vector<StoreAddress> addresses;
  for (const auto part : std::views::split(text, ','))
    addresses.push_back(parse_store_address(what, {part.begin(), part.end()}));
  return addresses;
}

LaunchInfo launch_at(int rank, int size, std::string_view address) {
  check_rank(rank, size);
  return {.rank = rank,
          .size = size,
          .store = parse_store_address("the address", address),
          .port_is_given = true};
}

std::string first_slurm_host(std::string_view list) {
  std::string host;
  std::string_view rest = list;
  while (!rest.empty() && rest.front() != ',') {
    if (rest.front() != '[') {
      host += rest.front();
      rest.remove_prefix(1);
      continue;
    }
    const std::size_t close = rest.find(']');
    if (close == std::string_view::npos) break;
    host += rest.substr(1, rest.find_first_of("-,]") - 1);
    rest.remove_prefix(close + 1);
  }
  if (host.empty() || rest.starts_with('[')) {
    throw_invalid(R"(SLURM_STEP_NODELIST is {}, but must be a list of hosts such as "gpu[01-04],cpu3")",
                  quote(list));
  }
  return host;
}

}  // namespace collectives::detail
