// Injects seeded faults into real jobs, and counts what goes wrong. docs/testing.md describes it.
#include <atomic>
#include <cstdio>
#include <future>
#include <mutex>

#include "launch/program.h"
#include "soak/supervisor.h"

namespace collectives::soak {
namespace {

constexpr std::string_view usage = R"(Usage: soak [options]
  --scenario S   groups, checkpoints or membership (default groups)
  --faults N     run trials until there have been that many faults (default 20)
  --seed S       the first trial's seed; the next has S + 1 (default 1)
  --jobs J       how many trials run at once (default 1)
  --deadline MS  the timeout in trials that stop a rank (default 1000)
  --limit MS     a trial that takes longer counts as a hang (default 60000)
  --plant D      commit a defect on purpose: hang, result, blame, touch, leak, crash or successor
  --verbose      print every trial, with its ranks' output
)";

constexpr auto scenario_names = std::to_array<std::string_view>({"groups", "checkpoints", "membership"});
constexpr std::array scenario_makers = {make_group_faults, make_checkpoint_faults, make_membership_faults};

struct Options {
  std::size_t scenario = 0;
  TrialOptions first{.seed = 1};
  std::int64_t faults = 20;
  std::int64_t jobs = 1;
  Milliseconds limit{60'000};
  bool verbose = false;
  bool is_rank = false;
};

Options parse(detail::Flags& flags) {
  Options options;
  while (flags.next()) {
    if (flags.is("--scenario")) {
      options.scenario = flags.choice(scenario_names);
    } else if (flags.is("--faults")) {
      options.faults = flags.number(1, 1'000'000'000);
    } else if (flags.is("--seed")) {
      options.first.seed = flags.number(0, INT64_MAX);
    } else if (flags.is("--jobs")) {
      options.jobs = flags.number(1, 64);
    } else if (flags.is("--deadline")) {
      options.first.deadline = Milliseconds(flags.number(1, 3'600'000));
    } else if (flags.is("--limit")) {
      options.limit = Milliseconds(flags.number(1, 3'600'000));
    } else if (flags.is("--plant")) {
      options.first.plant = static_cast<Defect>(flags.choice(defect_names));
    } else if (flags.is("--verbose")) {
      options.verbose = true;
    } else if (flags.is("--as-rank")) {
      options.is_rank = true;
    } else {
      flags.refuse();
    }
  }
  return options;
}

bool run_trials(const Options& options, std::span<const std::string> arguments) {
  std::atomic<std::int64_t> started = 0;
  std::atomic<std::int64_t> faults = 0;
  std::mutex mutex;
  Tally tally;
  const auto work = [&] {
    while (faults++ < options.faults) {
      TrialOptions trial = options.first;
      trial.seed += static_cast<std::uint64_t>(started++);
      std::vector<std::string> command = {detail::this_program()};
      command.insert(command.end(), arguments.begin(), arguments.end());
      command.insert(command.end(), {"--seed", std::to_string(trial.seed), "--as-rank"});
      const std::unique_ptr<Scenario> scenario = scenario_makers.at(options.scenario)(trial);
      std::string output;
      const std::vector<Verdict> verdicts = scenario->run(command, options.limit, output);
      faults += std::ssize(verdicts) - 1;

      const std::lock_guard lock(mutex);
      std::vector<Finding> findings;
      for (const Verdict& verdict : verdicts) {
        tally.add(verdict);
        findings.insert(findings.end(), verdict.findings.begin(), verdict.findings.end());
      }
      if (findings.empty() && !options.verbose) continue;
      fmt::print(stderr, "--scenario {} --seed {} --faults 1: {}\n", scenario_names.at(options.scenario),
                 trial.seed, scenario->describe());
      for (const auto& [defect, text] : findings) {
        fmt::print(stderr, "  {}: {}\n", defect_names.at(static_cast<std::size_t>(defect)), text);
      }
      fmt::print(stderr, "{}", output);
    }
  };
  std::vector<std::future<void>> jobs(static_cast<std::size_t>(options.jobs));
  for (auto& job : jobs) job = std::async(std::launch::async, work);
  for (auto& job : jobs) job.get();
  fmt::print("{}{}\n", tally.table(), tally.clean() ? "passed" : "failed");
  return tally.clean();
}

bool run(detail::Flags& flags) {
  const Options options = parse(flags);
  if (!options.is_rank) return run_trials(options, flags.words());
  act_as_rank(*scenario_makers.at(options.scenario)(options.first), options.first);
  return true;
}

}  // namespace
}  // namespace collectives::soak

int main(int argc, char** argv) {
  using namespace collectives;
  return detail::run_program("soak", soak::usage, argc, argv, soak::run);
}
