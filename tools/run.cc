#include <CLI/CLI.hpp>
#include <limits>
#include <memory>
#include <stdexcept>

#include "base/config.h"
#include "base/errors.h"
#include "base/text.h"
#include "commands.h"
#include "launch/launch.h"
#include "net/address.h"

namespace collectives::tools {
namespace {

using detail::JobSpec;

constexpr int most_nodes = 65536;
constexpr int longest_kill_after = 24 * 3600;

/// An option whose value is a whole number in a range.
template <class Assign>
CLI::Option* add_number(CLI::App& command, const std::string& flag, int least, int most, const Assign& assign,
                        const std::string& help) {
  const auto parse = [=](const std::string& text) {
    assign(static_cast<int>(detail::parse_in_range(flag, text, least, most)));
  };
  return command.add_option_function<std::string>(flag, parse, help);
}

void check_usage(const CLI::App& command, const JobSpec& spec) {
  if (const auto extras = command.remaining(); !extras.empty()) {
    detail::throw_invalid(
        "{} is not a flag of `collectives run`; --help lists them, and the program goes after \"--\"",
        detail::quote(extras.front()));
  }
  if (spec.command.empty()) {
    detail::throw_invalid("there is no program to run; use: collectives run -n N -- PROGRAM ARGS...");
  }
  if (command.count("--join") != 0 && spec.join.empty())
    detail::throw_invalid("--join needs the job's HOST:PORT");
  for (const char* flag : {"--nnodes", "--node-rank", "--master-addr", "--master-port"}) {
    if (!spec.join.empty() && command.count(flag) != 0)
      detail::throw_invalid("{} is for starting a job, and cannot go with --join", flag);
  }
  for (const char* flag : {"--node-rank", "--master-addr", "--master-port"}) {
    if (spec.nodes > 1 && command.count(flag) == 0)
      detail::throw_invalid("--nnodes {} needs {}", spec.nodes, flag);
  }
}

/// COLLECTIVES_JOIN makes a launcher's ranks newcomers, as it does any other process.
void read_join_variable(JobSpec& spec) {
  if (!spec.join.empty()) return;
  spec.join = detail::Config::from_environment().join;
  if (spec.join != "1") return;
  if (spec.master_port == 0)
    detail::throw_invalid("COLLECTIVES_JOIN is 1, so the job's --master-port is needed");
  spec.join = detail::format_endpoint(spec.master_address, spec.master_port);
}

void run(const JobSpec& spec) {
  const detail::JobResult job = detail::run_job(spec);
  if (job.succeeded()) return;
  std::string report = job.failure;
  std::vector<int> stopped;
  for (const detail::RankResult& rank : job.ranks) {
    if (rank.ended_by_launcher) {
      stopped.push_back(rank.rank);
    } else if (!rank.succeeded() && rank.rank != job.first_failed && !spec.keep_going) {
      report += fmt::format("\n  then rank {} {}", rank.rank, detail::describe_end(rank));
    }
  }
  if (!stopped.empty()) report += fmt::format("\n  the launcher stopped {}", detail::format_ranks(stopped));
  throw std::runtime_error(report);
}

}  // namespace

void add_run_command(CLI::App& app, std::vector<std::string> program) {
  const auto spec = std::make_shared<JobSpec>();
  spec->command = std::move(program);
  spec->forward_signals = true;
  spec->notify = say;

  CLI::App& command = *app.add_subcommand("run", "Start the ranks of a job and supervise them");
  command.footer("The program and its arguments go last: collectives run -n 4 -- PROGRAM ARGS...");
  command.allow_extras();
  add_number(
      command, "-n", 1, detail::most_local_ranks, [spec](int value) { spec->ranks = value; },
      "How many ranks to start on this node")
      ->type_name("N")
      ->required();
  add_number(
      command, "--nnodes", 1, most_nodes, [spec](int value) { spec->nodes = value; },
      "How many nodes the job has (default: 1)")
      ->type_name("K");
  add_number(
      command, "--node-rank", 0, most_nodes - 1, [spec](int value) { spec->node_rank = value; },
      "Which node this is, from 0 to K-1")
      ->type_name("I");
  command.add_option("--master-addr", spec->master_address, "The name or address of node 0")->type_name("A");
  add_number(
      command, "--master-port", 0, std::numeric_limits<std::uint16_t>::max(),
      [spec](int value) { spec->master_port = static_cast<std::uint16_t>(value); },
      "The port that node 0 listens on (default for one node: a free one)")
      ->type_name("P");
  command.add_flag("--keep-going", spec->keep_going, "Let the other ranks go on when one fails");
  add_number(
      command, "--max-replacements", 0, std::numeric_limits<int>::max(),
      [spec](int value) { spec->max_replacements = value; },
      "Keep going, and start a newcomer for each rank that this node loses, K times at most")
      ->type_name("K");
  command
      .add_option("--join", spec->join, "Bring N newcomers to the job that is running there, and keep going")
      ->type_name("HOST:PORT");
  command.add_flag_callback(
      "--prefix-output", [spec] { spec->output = detail::OutputMode::prefix; },
      "Put the rank before each line of output");
  command.add_flag_callback(
      "--no-bind", [spec] { spec->bind = false; }, "Do not give each rank its own share of the cores");
  add_number(
      command, "--kill-after", 0, longest_kill_after,
      [spec](int value) { spec->kill_after = std::chrono::seconds(value); },
      "How long a rank that is told to end has before SIGKILL (default: 5)")
      ->type_name("SECONDS");

  command.callback([&command, spec] {
    check_usage(command, *spec);
    read_join_variable(*spec);
    spec->keep_going |= command.count("--max-replacements") != 0 || !spec->join.empty();
    run(*spec);
  });
}

}  // namespace collectives::tools
