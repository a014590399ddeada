#include "launch/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "base/errors.h"

namespace collectives::detail {

bool eventually(const std::function<bool()>& condition) {
  const TimePoint deadline = deadline_after(std::chrono::seconds(40));
  while (!condition()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(Milliseconds(5));
  }
  return true;
}

char process_state(int pid) {
  const std::string stat = read_file(fmt::format("/proc/{}/stat", pid));
  return stat.empty() ? '\0' : stat.at(stat.rfind(')') + 2);
}

std::vector<std::string> sorted_lines(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  std::ranges::sort(lines);
  return lines;
}

Process::Process(std::vector<std::string> command, const std::string& folder, const std::string& input) {
  files_.write("in", input);
  std::vector<char*> arguments(command.size() + 1, nullptr);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_addchdir_np(&actions, files_.path().c_str());
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "in", O_RDONLY, 0);
  ::posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "out", O_WRONLY | O_CREAT | O_APPEND, 0600);
  ::posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "err", O_WRONLY | O_CREAT | O_APPEND, 0600);
  if (!folder.empty()) ::posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
  const int error = ::posix_spawnp(&pid_, arguments[0], &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw_errno("start " + command[0], error);
}

Process::~Process() {
  signal(SIGKILL);
  wait();
}

void Process::signal(int number) const {
  if (running_) ::kill(pid_, number);
}

bool Process::running() {
  int status = 0;
  if (running_ && ::waitpid(pid_, &status, WNOHANG) == pid_) {
    running_ = false;
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  }
  return running_;
}

int Process::wait() {
  eventually([this] { return !running(); });
  return status_;
}

}  // namespace collectives::detail
