#pragma once

#include <csignal>
#include <optional>
#include <string>

#include "base/fd.h"

namespace collectives::detail {

/// Blocks the signals that a launcher passes on, for this thread and scope, and hands them over as data.
class SignalFd {
 public:
  SignalFd();
  SignalFd(const SignalFd&) = delete;
  SignalFd& operator=(const SignalFd&) = delete;
  ~SignalFd();

  /// Readable when a signal is waiting.
  int fd() const noexcept { return fd_.get(); }
  /// Never waits.
  std::optional<int> next() noexcept;

 private:
  sigset_t previous_{};
  Fd fd_;
};

/// "SIGTERM".
std::string signal_name(int signal);

}  // namespace collectives::detail
