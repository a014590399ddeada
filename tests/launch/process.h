#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "support/scratch.h"

namespace collectives::detail {

/// Whether `condition` comes true within a time that is ample on a loaded machine.
bool eventually(const std::function<bool()>& condition);

/// The state letter from /proc, such as 'S' or 'T', or zero when there is no such process.
char process_state(int pid);

std::vector<std::string> sorted_lines(const std::string& text);

/// A program under test, with its output in files. It is killed if it is still running at the end.
class Process {
 public:
  /// The program is looked up in PATH. It starts in `folder`, or else in one of its own.
  explicit Process(std::vector<std::string> command, const std::string& folder = "",
                   const std::string& input = "");
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  int pid() const { return pid_; }
  void signal(int number) const;
  bool running();
  /// Its exit status, minus the signal that killed it, or 1000 if it does not end.
  int wait();

  std::string out() const { return files_.read("out"); }
  std::string err() const { return files_.read("err"); }

 private:
  Scratch files_;
  pid_t pid_ = -1;
  bool running_ = true;
  int status_ = 1000;
};

}  // namespace collectives::detail
