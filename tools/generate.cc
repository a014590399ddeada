// Gives apps/generate the launcher.
#include <algorithm>

#include "bootstrap/launcher_env.h"
#include "command/program.h"
#include "launch/cores.h"
#include "launch/launch.h"

namespace collectives::tools {

LaunchedRank launched_rank() {
  const detail::LaunchInfo launch = detail::read_launch();
  return {launch.rank, launch.size};
}

std::vector<std::vector<int>> physical_cores() { return detail::allowed_cores(); }

int most_stages() noexcept { return detail::most_local_ranks; }

std::optional<StagesFailure> run_stages(const std::vector<std::string>& arguments, int stages,
                                        std::optional<int> threads) {
  detail::JobSpec spec{.command = arguments, .ranks = stages, .forward_signals = true, .notify = say};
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
