#include "launch/launch.h"

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "base/config.h"
#include "base/errors.h"
#include "base/text.h"
#include "bootstrap/launcher_env.h"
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
  if (!spec.join.empty()) parse_store_addresses("the address to join", spec.join);
  if (spec.nodes > 1 && spec.master_port == 0) {
    throw_invalid("a job of {} nodes needs a master port from 1 to 65535", spec.nodes);
  }
}

}  // namespace

JobResult run_job(const JobSpec& spec) {
  check(spec);
  Config config = Config::from_environment();
  // Nobody else can come to a port that nobody has chosen. Otherwise the user's own secret lets newcomers in.
  if (spec.master_port == 0 && spec.join.empty() && config.token.empty()) config.token = random_hex(16);

  Nodes nodes(spec, config);
  Processes processes(spec);
  JobResult result;
  {
    // Signals act as usual again before the last of the output is written, which may block.
    const auto signals = spec.forward_signals ? std::make_unique<SignalFd>() : nullptr;
    result = supervise(spec, RankSetup(spec, nodes, config.token), processes, nodes, signals.get());
    processes.kill_all();
  }
  for (auto& [index, output] : processes.finish()) result.ranks[index].output = std::move(output);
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
