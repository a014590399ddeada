#pragma once

#include <string>
#include <thread>
#include <vector>

#include "base/fd.h"
#include "launch/launch.h"
#include "launch/reaper.h"

namespace collectives::detail {

/// Prefixes or captures what ranks write. It has a thread, so that a slow reader holds up the ranks that
/// write and not their supervision.
class OutputRelay {
 public:
  /// Points each process's stdout and stderr at pipes, unless the mode is `inherit`.
  OutputRelay(OutputMode mode, int first_rank, std::vector<ProcessSpec>& processes);
  OutputRelay(const OutputRelay&) = delete;
  OutputRelay& operator=(const OutputRelay&) = delete;
  ~OutputRelay();

  /// Call it once the processes have their ends of the pipes.
  void start();
  /// Passes on what is left in the pipes. Returns what was captured, by process, or else nothing.
  std::vector<std::string> finish();

 private:
  struct Pipe {
    Fd source;
    int sink = -1;  // negative to capture
    std::string prefix{};
    std::string text{};       // captured, or a line without its end
    std::size_t dropped = 0;  // bytes cut from the middle of a capture
  };

  int add_pipe(int sink, int rank);
  void relay();
  void stop() noexcept;
  static void read_from(Pipe& pipe);
  static void pass_on_lines(Pipe& pipe, bool at_end);

  std::vector<Pipe> pipes_;
  std::vector<Fd> write_ends_;
  Fd stop_event_;
  std::thread thread_;
};

}  // namespace collectives::detail
