#include <collectives/collectives.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <numeric>
#include <stdexcept>

#include "base/config.h"
#include "base/errors.h"
#include "base/text.h"
#include "bootstrap/launcher_env.h"
#include "commands.h"
#include "machine_report.h"
#include "net/address.h"

namespace collectives::tools {
namespace {

/// Someone is watching, so a dead link must not take the library's five minutes to show.
constexpr std::chrono::seconds default_timeout{30};
/// More than a packet holds, so that a link that drops large ones fails too.
constexpr std::size_t message_elements = 8192;

constexpr std::string_view unusable = "unusable: ";
constexpr std::string_view failed = "FAILED: ";

/// Flushed at once, so that a check that hangs shows how far things got.
void print(const std::string& text) {
  fmt::print("{}", text);
  (void)std::fflush(stdout);
}

/// Every pair exchanges a message, and then all take part in a sum.
void exercise(ProcessGroup& group) {
  const int rank = group.rank();
  const auto message_of = [](int sender) { return std::vector(message_elements, sender + 1); };
  const std::vector<int> mine = message_of(rank);
  std::vector<int> got(mine.size());
  for (int step = 1; step < group.size(); ++step) {
    const int from = (rank + group.size() - step) % group.size();
    group.exchange({Transfer::send(mine, (rank + step) % group.size()), Transfer::recv(got, from)});
    if (got != message_of(from)) {
      detail::throw_error(ErrorCode::system, "rank {} got wrong data from rank {}", rank, from);
    }
  }
  group.all_reduce(mine, got);
  if (got != std::vector(mine.size(), group.size() * (group.size() + 1) / 2)) {
    detail::throw_error(ErrorCode::system, "rank {} got a wrong sum", rank);
  }
}

/// This rank's finding on one backend. Each check has a group of its own, so a failure spoils no other.
std::string try_backend(GroupCoordinator& world, BackendKind kind) {
  std::vector<int> all(world.ranks().size());
  std::iota(all.begin(), all.end(), 0);
  GroupOptions options{.name = std::string(to_string(kind)), .device_backend = kind};
  if (kind != BackendKind::nccl) options.cpu_backend = kind;
  try {
    GroupCoordinator group = *world.split_group({all}, options);
    exercise(group.cpu_group());
    exercise(group.device_group());
    std::string finding = world.size() == 1 ? "usable" : "ok, all ranks reach each other";
    if (kind != BackendKind::automatic) return finding;
    return fmt::format("{}; {} for the CPU group, {} for the device group", finding,
                       group.cpu_group().backend_name(), group.device_group().backend_name());
  } catch (const Error& error) {
    const std::string_view text = error.what();
    if (error.code() != ErrorCode::unavailable) return fmt::format("{}{}", failed, text);
    // What comes before the reason only names the check's own group.
    const std::size_t colon = text.find(": ");
    return fmt::format("{}{}", unusable, colon == std::string_view::npos ? text : text.substr(colon + 2));
  }
}

/// The worst of the ranks' findings.
std::string check_backend(GroupCoordinator& world, BackendKind kind) {
  // Ranks that passed wait here for those that are running into the check's own deadline.
  const auto patience = 3 * std::min(world.cpu_group().timeout(), detail::longest_timeout);
  const std::vector<std::string> findings =
      world.all_gather_bytes(try_backend(world, kind), {.timeout = patience});
  for (const std::string_view verdict : {failed, unusable}) {
    for (const std::string& finding : findings) {
      if (finding.starts_with(verdict)) return finding;
    }
  }
  return findings.front();
}

/// A section for each host, written by its first rank.
std::string describe_hosts(GroupCoordinator& world) {
  const RankInfo self = world.rank_info(world.rank());
  std::vector<int> neighbours;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (world.rank_info(rank).host == self.host) neighbours.push_back(rank);
  }
  std::string section;
  if (neighbours.front() == world.rank()) {
    section =
        fmt::format("Host {}, {} of {}\n{}{}", self.host_name, detail::format_ranks(neighbours), world.size(),
                    describe_machine(), report_line("Chosen", describe_interface(self.address)));
  }
  const std::vector<std::string> sections = world.all_gather_bytes(section);
  return std::accumulate(sections.begin(), sections.end(), std::string());
}

GroupCoordinator join() {
  const bool prints = detail::read_launch().rank == 0;
  // The backends that the environment names may be the very thing that is wrong.
  GroupOptions options{.cpu_backend = BackendKind::automatic, .device_backend = BackendKind::automatic};
  if (!detail::environment_variable("COLLECTIVES_TIMEOUT")) options.timeout = default_timeout;
  try {
    return init(options);
  } catch (const Error&) {
    if (prints) print(fmt::format("Host {}\n{}", detail::host_name(), describe_machine()));
    throw;
  }
}

void examine() {
  const detail::Config config = detail::Config::from_environment();
  GroupCoordinator world = join();
  const auto report = [&](const std::string& text) {
    if (world.is_first_rank()) print(text);
  };
  report(describe_hosts(world) + "Backends\n");
  std::string problems;
  for (const BackendKind kind : {BackendKind::automatic, BackendKind::shm, BackendKind::tcp,
                                 BackendKind::fabric, BackendKind::gloo, BackendKind::nccl}) {
    const std::string finding = check_backend(world, kind);
    report(report_line(to_string(kind), finding));
    if (finding.starts_with(failed)) problems += fmt::format("\n  {} failed", to_string(kind));
    const auto demand = [&](const char* variable) {
      problems += fmt::format("\n  {} asks for {}, which cannot serve that group", variable, to_string(kind));
    };
    if (kind == config.cpu_backend && (finding.starts_with(unusable) || kind == BackendKind::nccl)) {
      demand("COLLECTIVES_CPU_BACKEND");
    }
    if (kind == config.device_backend && finding.starts_with(unusable)) demand("COLLECTIVES_DEVICE_BACKEND");
  }
  // A launcher may end the job at the first failed rank, so none leaves before the report is out.
  world.barrier();
  if (!problems.empty())
    throw std::runtime_error(fmt::format("rank {} found problems:{}", world.rank(), problems));
}

}  // namespace

void add_doctor_command(CLI::App& app) {
  app.add_subcommand("doctor", "Describe this machine and check the backends")
      ->footer("Under a launcher it checks the whole job: collectives run -n 4 -- collectives doctor")
      ->callback(examine);
}

}  // namespace collectives::tools
