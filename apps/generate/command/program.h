// What `generate` needs from the program that it is a subcommand of. tools/generate.cc and tools/main.cc
// define these.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace collectives::tools {

/// Writes "collectives: <text>" to stderr.
void say(std::string_view text) noexcept;

/// This process's place in a launcher's job, which is known before init(). Without a launcher it is alone.
struct LaunchedRank {
  int rank = 0;
  int size = 1;
  /// It joins a job that is running. One that takes no particular rank's place has its local rank.
  bool is_newcomer = false;
  /// Set if the launcher lets the others go on after a loss: the most newcomers that it starts.
  std::optional<int> replacements{};
  /// The launcher is `collectives run`, and ends the job at the first loss.
  bool stops_survivors = false;
};
LaunchedRank launched_rank();

/// The logical CPUs that this thread may use, by physical core.
std::vector<std::vector<int>> physical_cores();

/// The most ranks that run_stages() starts.
int most_stages() noexcept;

struct StagesFailure {
  std::string message;
  /// The stage that failed first refused the user's input.
  bool is_bad_input = false;
  bool first_stage_was_killed = false;
};

/// Runs this program with `arguments` as the ranks of one job, which download nothing, and waits for them.
/// Each is bound to its share of the cores, unless that has fewer CPUs than `threads`.
std::optional<StagesFailure> run_stages(const std::vector<std::string>& arguments, int stages,
                                        std::optional<int> threads, bool keeps_going);

}  // namespace collectives::tools
