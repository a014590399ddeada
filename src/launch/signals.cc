#include "launch/signals.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include <cstring>

#include "base/errors.h"

namespace collectives::detail {

SignalFd::SignalFd() {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : {SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP}) sigaddset(&set, signal);
  // A blocked signal is queued even when it is ignored, which would defeat nohup.
  struct sigaction on_hangup{};
  ::sigaction(SIGHUP, nullptr, &on_hangup);
  if (on_hangup.sa_handler != SIG_IGN) sigaddset(&set, SIGHUP);

  fd_ = Fd(::signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!fd_) throw_errno("watch for signals");
  ::pthread_sigmask(SIG_BLOCK, &set, &previous_);
}

SignalFd::~SignalFd() {
  // What came while the ranks were ending was meant for them, and must not cut the launcher's report short.
  while (next()) {
  }
  ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr);
}

std::optional<int> SignalFd::next() noexcept {
  signalfd_siginfo info{};
  if (::read(fd_.get(), &info, sizeof info) <= 0) return std::nullopt;
  return static_cast<int>(info.ssi_signo);
}

std::string signal_name(int signal) {
  const char* name = ::sigabbrev_np(signal);
  return name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", signal);
}

}  // namespace collectives::detail
