// The process that stands between a launcher and its ranks.
//
// A launcher that gets SIGKILL cannot clean up, and PR_SET_PDEATHSIG does not reach grandchildren. So the
// ranks are children of a reaper, which adopts their orphans and kills all it has when its socket to the
// launcher closes. It also leaves the launcher's own children and SIGCHLD alone.
#pragma once

#include <sched.h>
#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"

namespace collectives::detail {

struct ProcessSpec {
  /// "NAME=value", complete.
  std::vector<std::string> environment{};
  std::optional<cpu_set_t> cores{};
  bool reads_stdin = false;
  /// Descriptors for stdout and stderr. A negative one keeps the launcher's.
  int out = -1;
  int err = -1;
};

struct ProcessEvent {
  enum class Kind { started, cannot_start, ended };
  Kind kind = Kind::started;
  /// Which of the reaper's processes.
  std::size_t index = 0;
  /// By kind: the pid, an errno value or a wait status.
  int value = 0;
};

class Reaper {
 public:
  static constexpr std::size_t all = SIZE_MAX;

  /// Starts each process in a process group of its own. All share one new session.
  Reaper(std::vector<std::string> command, const std::string& directory, std::vector<ProcessSpec> processes);
  Reaper(const Reaper&) = delete;
  Reaper& operator=(const Reaper&) = delete;
  /// Kills the processes and their descendants, and waits for them.
  ~Reaper();

  /// Readable when there is an event.
  int fd() const noexcept { return socket_.get(); }
  /// Never waits. Throws `system` if the reaper was killed, which kills its processes too.
  std::optional<ProcessEvent> next_event();
  /// Signals the group of that process, or of `all`, if it is still running.
  void signal(std::size_t index, int signal) noexcept;

 private:
  Fd socket_;
  pid_t pid_ = -1;
};

}  // namespace collectives::detail
