// Gives apps/generate the launcher.
#include <algorithm>
#include <limits>

#include "base/text.h"
#include "bootstrap/launcher_env.h"
#include "command/program.h"
#include "launch/cores.h"
#include "launch/launch.h"

namespace collectives::tools {

LaunchedRank launched_rank() {
  const bool is_newcomer = !detail::Config::from_environment().join.empty();
  const detail::LaunchInfo launch = is_newcomer ? detail::read_newcomers_launch() : detail::read_launch();
  LaunchedRank own{launch.rank >= 0 ? launch.rank : launch.local_rank.value_or(0), launch.size, is_newcomer};
  if (const auto text = detail::environment_variable(detail::launcher_replacements_variable)) {
    own.replacements = detail::parse_in_range(detail::launcher_replacements_variable, *text, 0,
                                              std::numeric_limits<int>::max());
  } else if (const auto port = detail::environment_variable("COLLECTIVES_LAUNCHER_STORE")) {
    own.stops_survivors = port == detail::environment_variable("MASTER_PORT");
  }
  return own;
}

std::vector<std::vector<int>> physical_cores() { return detail::allowed_cores(); }

int most_stages() noexcept { return detail::most_local_ranks; }

std::optional<StagesFailure> run_stages(const std::vector<std::string>& arguments, int stages,
                                        std::optional<int> threads, bool keeps_going) {
  detail::JobSpec spec{.command = arguments,
                       .ranks = stages,
                       .forward_signals = true,
                       .keep_going = keeps_going,
                       .notify = say};
  spec.command.insert(spec.command.begin(), detail::this_program());
  spec.environment = [](int) { return detail::EnvironmentChanges{{"HF_HUB_OFFLINE", "1"}}; };
  const auto shares = detail::share_cores(detail::allowed_cores(), stages);
  spec.bind = std::ranges::all_of(shares, [&](const auto& cpus) { return std::ssize(cpus) >= threads; });

  const detail::JobResult job = detail::run_job(spec);
  if (job.succeeded()) return std::nullopt;
  return StagesFailure{.message = job.failure,
                       .is_bad_input = job.first_failed && job.ranks[*job.first_failed].exit_status == 2,
                       .first_stage_was_killed = job.ranks.front().signal != 0};
}

}  // namespace collectives::tools
