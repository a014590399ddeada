#include "rendezvous/launcher_env.h"

#include <unistd.h>

#include <limits>

#include "core/errors.h"
#include "core/text.h"
#include "rendezvous/address.h"
#include "rendezvous/socket.h"
#include "rendezvous/store/protocol.h"

namespace collectives::detail {
namespace {

constexpr auto most_ranks = static_cast<int>(StoreLimits().connections);

struct Launcher {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

constexpr Launcher torchrun{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
constexpr Launcher open_mpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                            "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr Launcher mpich{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
constexpr Launcher slurm{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
                         "SLURM_STEP_TASKS_PER_NODE"};

/// FNV-1a, which unlike std::hash is the same in every build.
std::uint64_t stable_hash(std::string_view text) {
  std::uint64_t hash = 0xCBF2'9CE4'8422'2325;
  for (const char letter : text) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100'0000'01B3;
  return hash;
}

std::uint16_t parse_port(std::string_view what, std::string_view text) {
  return static_cast<std::uint16_t>(parse_in_range(what, text, 1, 65535));
}

std::string_view without_brackets(std::string_view host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

void set_tcp_store(Launch& launch, std::string_view host, std::uint16_t port) {
  launch.store = {.host = std::string(without_brackets(host)), .port = port};
  launch.one_host = launch.one_host || is_loopback(launch.store.host);
  if (launch.one_host && launch.store.host != "::1") launch.store.host = "localhost";
}

class LaunchReader {
 public:
  explicit LaunchReader(const Environment& environment) : get_(environment) {}

  Launch read() const {
    const Launcher* launcher = detect();
    if (launcher == nullptr) return {};
    Launch launch;
    launch.size = number(launcher->size, launcher->rank, 1, most_ranks);
    launch.rank = number(launcher->rank, launcher->size, 0, launch.size - 1);
    if (get_(launcher->local_rank)) {
      launch.local_rank = number(launcher->local_rank, launcher->rank, 0, most_ranks - 1);
    }
    launch.one_host = get_(launcher->local_size) == std::to_string(launch.size);
    if (launch.size == 1) return launch;
    if (launcher == &torchrun) {
      find_torchrun_store(launch);
    } else if (launcher == &slurm) {
      find_slurm_store(launch);
    } else {
      find_mpi_store(launch, *launcher);
    }
    return launch;
  }

 private:
  /// An inner launcher inherits the outer one's variables, so the order matters.
  const Launcher* detect() const {
    // A batch script has SLURM_PROCID too, without being a task of srun's.
    const bool in_step = get_(slurm.size) || get_("SLURM_STEP_NODELIST");
    // srun sets PMI_RANK itself when its PMI plugin is on.
    const bool pmi_is_sruns = in_step && !get_(mpich.local_rank) && get_(mpich.rank) == get_(slurm.rank) &&
                              get_(mpich.size) == get_(slurm.size);
    if (get_(torchrun.rank)) return &torchrun;
    if (get_(open_mpi.rank)) return &open_mpi;
    if (get_(mpich.rank) && !pmi_is_sruns) return &mpich;
    if (in_step) return &slurm;

    for (const Launcher* launcher : {&torchrun, &open_mpi, &mpich}) {
      for (const char* name : {launcher->size, launcher->local_rank}) {
        if (get_(name)) throw_missing(launcher->rank, name);
      }
    }
    for (const char* name : {"MASTER_ADDR", "MASTER_PORT"}) {
      if (get_(name)) throw_missing(torchrun.rank, name);
    }
    return nullptr;
  }

  void find_torchrun_store(Launch& launch) const {
    const std::string host = require("MASTER_ADDR", torchrun.rank);
    const std::string port = require("MASTER_PORT", torchrun.rank);
    set_tcp_store(launch, host, parse_port("MASTER_PORT", port));
    if (get_("COLLECTIVES_LAUNCHER_STORE") == port) {
      launch.store_host = StoreHost::launcher;
    } else if (get_("TORCHELASTIC_USE_AGENT_STORE") == "True") {
      launch.store_host = StoreHost::torchrun;
    }
  }

  void find_mpi_store(Launch& launch, const Launcher& launcher) const {
    if (const auto host = get_("MASTER_ADDR")) {
      return set_tcp_store(launch, *host, parse_port("MASTER_PORT", require("MASTER_PORT", "MASTER_ADDR")));
    }
    if (const auto port = get_("MASTER_PORT"); port && launch.one_host) {
      return set_tcp_store(launch, "localhost", parse_port("MASTER_PORT", *port));
    }
    const std::string job = &launcher == &open_mpi ? open_mpi_job() : mpich_job();
    if (!launch.one_host || job.empty()) {
      throw_invalid(
          "MASTER_ADDR is not set, and mpirun does not say where rank 0 runs. Pass every rank MASTER_ADDR "
          "(the host of rank 0) and MASTER_PORT (a free port there).");
    }
    set_local_store(launch, job);
  }

  std::string open_mpi_job() const {
    const std::string job = get_("PMIX_NAMESPACE").value_or(get_("OMPI_MCA_ess_base_jobid").value_or(""));
    // Open MPI 4 has only 16 bits to tell mpiruns apart. The folder's name holds mpirun's whole pid.
    return job.empty() ? job : fmt::format("ompi/{}/{}", job, get_("PMIX_SERVER_TMPDIR").value_or(""));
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

  void find_slurm_store(Launch& launch) const {
    const auto host = get_("MASTER_ADDR");
    const auto port = get_("MASTER_PORT");
    const std::string nodes = host ? get_("SLURM_STEP_NODELIST").value_or("")  //
                                   : require("SLURM_STEP_NODELIST", slurm.size);
    if (!nodes.empty() && nodes.find_first_of("[,") == std::string::npos) launch.one_host = true;
    if (port)
      return set_tcp_store(launch, host ? *host : first_slurm_host(nodes), parse_port("MASTER_PORT", *port));

    launch.job =
        fmt::format("slurm/{}.{}", require("SLURM_JOB_ID", slurm.size), get_("SLURM_STEP_ID").value_or("0"));
    if (launch.one_host && !host) return set_local_store(launch, launch.job);
    // Below 32768, where the kernel starts handing out ports to outgoing connections.
    const auto derived = static_cast<std::uint16_t>(20000 + stable_hash(launch.job) % 12000);
    set_tcp_store(launch, host ? *host : first_slurm_host(nodes), derived);
  }

  static void set_local_store(Launch& launch, std::string_view job) {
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

Launch read_launch(const Environment& environment) { return LaunchReader(environment).read(); }

void check_rank(int rank, int size) {
  if (size < 1 || size > most_ranks) {
    throw_invalid("the world size is {}, but must be from 1 to {}", size, most_ranks);
  }
  if (rank < 0 || rank >= size) throw_invalid("the rank is {}, but must be from 0 to {}", rank, size - 1);
}

Launch launch_at(int rank, int size, std::string_view address) {
  check_rank(rank, size);
  const std::size_t colon = address.rfind(':');
  const std::string_view host = address.substr(0, colon);
  const std::string_view bare = without_brackets(host);
  if (colon == std::string_view::npos || bare.empty() ||
      bare.find_first_of("[]/ ") != std::string_view::npos || (is_ipv6(host) && bare == host)) {
    throw_invalid(R"(the address is {}, but must be "host:port" or "[ipv6]:port")", quote(address));
  }
  Launch launch{.rank = rank, .size = size};
  set_tcp_store(launch, host, parse_port("the port of " + quote(address), address.substr(colon + 1)));
  return launch;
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
