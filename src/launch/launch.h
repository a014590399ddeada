// Starts the ranks of a job, supervises them, and tells how they ended.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"

namespace collectives::detail {

/// Changes to the launcher's environment. nullopt removes a variable.
using EnvironmentChanges = std::map<std::string, std::optional<std::string>>;

/// Far more than a host can use, so that a slip of the finger does not flood it with processes.
inline constexpr int most_local_ranks = 4096;

/// Tells a rank that the others may go on after a loss. It holds JobSpec::max_replacements.
inline constexpr const char* launcher_replacements_variable = "COLLECTIVES_LAUNCHER_REPLACEMENTS";

enum class OutputMode {
  inherit,  ///< Ranks write to the launcher's stdout and stderr themselves.
  prefix,   ///< Each line is passed on behind "[rank] ".
  capture,  ///< Both streams go to RankResult::output.
};

struct JobSpec {
  /// The program, looked up in PATH unless it has a slash, and its arguments.
  std::vector<std::string> command{};
  /// On this node.
  int ranks = 1;

  int nodes = 1;
  int node_rank = 0;
  std::string master_address = "127.0.0.1";
  /// Zero picks a free one, which only a job of one node can do.
  std::uint16_t master_port = 0;

  /// Called with each world rank, and applied after the launcher's own variables.
  std::function<EnvironmentChanges(int rank)> environment{};
  /// Where ranks start. Empty for the launcher's working directory.
  std::string directory{};
  /// Gives each rank a share of the allowed cores, if there are enough, and of the CPU quota.
  bool bind = true;
  OutputMode output = OutputMode::inherit;
  /// Blocks the usual signals on the calling thread while the job runs, and passes them on to the ranks.
  /// The process's other threads must have them blocked already.
  bool forward_signals = false;

  /// A failed rank stops no other, and the job succeeds if the rank that ends last does.
  bool keep_going = false;
  /// Under keep_going: how many times a newcomer is started for a process that has failed or been left out.
  int max_replacements = 0;
  /// Under keep_going: makes the processes newcomers to the job at this "host:port". Their ranks are only
  /// labels.
  std::string join{};
  /// World ranks whose end is no failure, and which are killed once this node's other ranks have ended.
  std::vector<int> may_die{};
  /// Ranks still running after this long are killed, and the job fails.
  Milliseconds timeout = longest_timeout;
  /// From a failure to SIGTERM: the time the other ranks have to notice it and say so.
  Milliseconds grace = std::chrono::seconds(1);
  /// From SIGTERM, or a forwarded signal that ends the job, to SIGKILL.
  Milliseconds kill_after = std::chrono::seconds(5);

  /// Told what a user should know before the job ends, such as a rank lost under keep_going.
  std::function<void(std::string_view)> notify{};
};

struct RankResult {
  /// A replacement has the one that its predecessor started with.
  int rank = 0;
  bool is_newcomer = false;
  int pid = 0;
  int exit_status = 0;
  /// The signal that killed it, or zero.
  int signal = 0;
  /// Whether it was still running when the launcher told it to end.
  bool ended_by_launcher = false;
  TimePoint end_time{};
  /// With OutputMode::capture. The middle of a very long output is left out.
  std::string output{};

  bool succeeded() const noexcept { return exit_status == 0 && signal == 0; }
};

struct JobResult {
  /// Why the job failed, on whichever node: "rank 2 (pid 9113 on node-b) failed first: it exited with
  /// status 3". Empty if it succeeded.
  std::string failure;
  /// The world rank that failed first, if a rank's failure is what ended the job.
  std::optional<int> first_failed;
  bool timed_out = false;
  /// This node's in rank order, and then the replacements.
  std::vector<RankResult> ranks;

  bool succeeded() const noexcept { return failure.empty(); }
};

/// Returns once the ranks and all their descendants are gone. They also go if this process is killed.
///
/// Throws Error: `invalid_argument` for a bad spec, `unavailable` when the program cannot be executed or
/// the port is taken, and the store's errors when the nodes cannot meet.
JobResult run_job(const JobSpec& spec);

/// "exited with status 3" or "was killed by SIGSEGV (signal 11, Segmentation fault)".
std::string describe_end(const RankResult& rank);

/// A path that executes the running program again.
std::string this_program();

}  // namespace collectives::detail
