#include "launch/reaper.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <cstring>
#include <span>

#include "base/errors.h"
#include "base/thread.h"

namespace collectives::detail {
namespace {

struct SignalRequest {
  std::size_t index;
  std::int64_t signal;
};

std::vector<char*> null_terminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

/// Calls `visit` with each entry of a /proc folder whose name is a number, without allocating.
template <class Visit>
void for_each_number_in(const char* path, Visit visit) {
  const Fd folder(::open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  alignas(dirent64) std::array<char, 4096> entries{};
  ssize_t size = 0;
  while ((size = ::getdents64(folder.get(), entries.data(), entries.size())) > 0) {
    for (const char* entry = entries.data(); entry < entries.data() + size;) {
      const char* name = entry + offsetof(dirent64, d_name);
      int number = 0;
      if (std::from_chars(name, name + std::strlen(name), number).ec == std::errc()) {
        visit(number, folder.get());
      }
      decltype(dirent64::d_reclen) length = 0;
      std::memcpy(&length, entry + offsetof(dirent64, d_reclen), sizeof length);
      entry += length;
    }
  }
}

/// The reaper's side. The launcher may have threads, so after the constructor this neither allocates nor
/// takes a lock. It runs with signals blocked.
class ReaperProcess {
 public:
  ReaperProcess(std::vector<std::string>& command, const std::string& directory,
                std::vector<ProcessSpec>& processes, int socket)
      : arguments_(null_terminated(command)),
        directory_(directory),
        processes_(processes),
        running_(processes.size(), 0),
        socket_(socket) {
    for (ProcessSpec& process : processes) environments_.push_back(null_terminated(process.environment));
  }

  [[noreturn]] void run() noexcept {
    // A session of its own keeps the terminal's signals, and those sent to the launcher's group, away.
    ::setsid();
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    ::prctl(PR_SET_NAME, "rank-reaper");
    for (int signal = 1; signal < NSIG; ++signal) {
      struct sigaction action{};
      ::sigaction(signal, nullptr, &action);
      const bool under_nohup = signal == SIGHUP && action.sa_handler == SIG_IGN;
      if (!under_nohup) (void)std::signal(signal, SIG_DFL);
    }
    sigset_t child_signal;
    sigemptyset(&child_signal);
    sigaddset(&child_signal, SIGCHLD);
    exits_ = ::signalfd(-1, &child_signal, SFD_NONBLOCK | SFD_CLOEXEC);
    if (exits_ < 0) {
      tell(ProcessEvent::Kind::cannot_start, 0, errno);
      ::_exit(1);
    }

    for (std::size_t index = 0; index < processes_.size(); ++index) start(index);
    for_each_number_in("/proc/self/fd", [this](int fd, int folder) {
      if (fd != folder && fd != socket_ && fd != exits_) ::close(fd);
    });
    serve();
    kill_descendants();
    ::_exit(0);
  }

 private:
  void tell(ProcessEvent::Kind kind, std::size_t index, int value) const {
    const ProcessEvent event{.kind = kind, .index = index, .value = value};
    ::send(socket_, &event, sizeof event, MSG_NOSIGNAL);
  }

  void start(std::size_t index) {
    const pid_t reaper = ::getpid();
    const pid_t pid = ::fork();
    if (pid == 0) {
      execute(index, reaper);
      tell(ProcessEvent::Kind::cannot_start, index, errno);
      ::_exit(127);
    }
    if (pid < 0) {
      tell(ProcessEvent::Kind::cannot_start, index, errno);
      return;
    }
    ::setpgid(pid, pid);  // on both sides, so that it holds whichever runs first
    running_[index] = pid;
    tell(ProcessEvent::Kind::started, index, pid);
  }

  /// Returns only on failure, with errno set.
  void execute(std::size_t index, pid_t reaper) const {
    const ProcessSpec& process = processes_[index];
    ::setpgid(0, 0);
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != reaper) ::_exit(127);
    // Binding only helps speed, so a sandbox that forbids it is no reason to fail.
    if (process.cores) ::sched_setaffinity(0, sizeof(cpu_set_t), &*process.cores);
    if (!process.reads_stdin && ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) < 0) return;
    if (process.out >= 0 && ::dup2(process.out, STDOUT_FILENO) < 0) return;
    if (process.err >= 0 && ::dup2(process.err, STDERR_FILENO) < 0) return;
    if (!directory_.empty() && ::chdir(directory_.c_str()) != 0) return;
    sigset_t none;
    sigemptyset(&none);
    ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
    ::execvpe(arguments_[0], arguments_.data(), environments_[index].data());
  }

  /// Until the launcher closes its end, or dies.
  void serve() {
    while (true) {
      std::array<pollfd, 2> waits{{{socket_, POLLIN, 0}, {exits_, POLLIN, 0}}};
      ::poll(waits.data(), waits.size(), -1);
      if (waits[1].revents != 0) reap();
      if (waits[0].revents == 0) continue;
      SignalRequest request{};
      if (::recv(socket_, &request, sizeof request, 0) <= 0) return;
      send_signal(request.index, static_cast<int>(request.signal));
    }
  }

  /// An unreaped child's id cannot be reused, so these signals reach no stranger.
  void send_signal(std::size_t index, int signal) const {
    for (const pid_t pid :
         index == Reaper::all ? std::span(running_) : std::span(running_).subspan(index, 1)) {
      if (pid == 0) continue;
      ::kill(-pid, signal);
      if (::getpgid(pid) != pid) ::kill(pid, signal);
    }
  }

  /// Returns whether any child is left.
  bool reap() {
    // waitpid(-1) goes by age, but a pending SIGCHLD names the child that ended first.
    signalfd_siginfo first{};
    if (::read(exits_, &first, sizeof first) > 0 && first.ssi_pid > 0) {
      reap_one(static_cast<pid_t>(first.ssi_pid));
    }
    pid_t reaped = 0;
    do {
      reaped = reap_one(-1);
    } while (reaped > 0);
    return reaped == 0;
  }

  pid_t reap_one(pid_t which) {
    int status = 0;
    const pid_t pid = ::waitpid(which, &status, WNOHANG);
    const auto found = std::ranges::find(running_, pid);
    if (pid > 0 && found != running_.end()) {
      *found = 0;
      tell(ProcessEvent::Kind::ended, static_cast<std::size_t>(found - running_.begin()), status);
    }
    return pid;
  }

  /// Each round kills the children, and their children become ours for the next. It gives up on those that
  /// cannot be killed, such as another user's.
  void kill_descendants() {
    send_signal(Reaper::all, SIGKILL);
    const TimePoint deadline = deadline_after(std::chrono::seconds(10));
    while (reap() && Clock::now() < deadline) {
      for_each_number_in("/proc", [](int pid, int /*folder*/) {
        siginfo_t info{};
        const bool is_child =
            ::waitid(P_PID, static_cast<id_t>(pid), &info, WEXITED | WNOHANG | WNOWAIT) == 0;
        if (is_child) ::kill(pid, SIGKILL);
      });
      pollfd wait{exits_, POLLIN, 0};
      ::poll(&wait, 1, 100);
    }
  }

  std::vector<char*> arguments_;
  const std::string& directory_;
  const std::vector<ProcessSpec>& processes_;
  std::vector<std::vector<char*>> environments_;
  std::vector<pid_t> running_;  // zero once reaped
  int socket_;
  int exits_ = -1;
};

}  // namespace

Reaper::Reaper(std::vector<std::string> command, const std::string& directory,
               std::vector<ProcessSpec> processes) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw_errno("make a socket pair");
  }
  const Fd reapers_end(ends[1]);
  socket_ = Fd::make_private(ends[0]);
  ReaperProcess process(command, directory, processes, reapers_end.get());

  const SignalsBlocked blocked;
  pid_ = ::fork();
  if (pid_ < 0) throw_errno("start a process");
  if (pid_ == 0) process.run();
}

Reaper::~Reaper() {
  ::shutdown(socket_.get(), SHUT_RDWR);
  while (::waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

std::optional<ProcessEvent> Reaper::next_event() {
  ProcessEvent event;
  const ssize_t size = ::recv(socket_.get(), &event, sizeof event, MSG_DONTWAIT);
  if (size > 0) return event;
  if (size < 0 && errno == EAGAIN) return std::nullopt;
  throw_error(ErrorCode::system, "the ranks' parent process (pid {}) was killed, and the ranks with it",
              pid_);
}

void Reaper::signal(std::size_t index, int signal) noexcept {
  const SignalRequest request{index, signal};
  ::send(socket_.get(), &request, sizeof request, MSG_NOSIGNAL | MSG_DONTWAIT);
}

}  // namespace collectives::detail
