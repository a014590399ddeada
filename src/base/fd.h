#pragma once

#include <optional>
#include <utility>

#include "base/clock.h"
#include "base/fork.h"

namespace collectives::detail {

/// Owns a file descriptor.
class Fd {
 public:
  Fd() noexcept = default;
  explicit Fd(int fd) noexcept : fd_(fd) {}
  Fd(Fd&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), private_to_(std::exchange(other.private_to_, std::nullopt)) {}
  Fd& operator=(Fd&& other) noexcept {
    Fd taken(std::move(other));
    std::swap(fd_, taken.fd_);
    std::swap(private_to_, taken.private_to_);
    return *this;
  }
  ~Fd();

  /// Owns a descriptor that forked children do not keep. A negative one gives an empty Fd.
  static Fd make_private(int fd);

  int get() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }

 private:
  int fd_ = -1;
  std::optional<ForkMark> private_to_;
};

/// Waits for poll() `events`, or for an error or a hang-up. Returns false at the deadline.
bool wait_ready(int fd, short events, TimePoint deadline);

}  // namespace collectives::detail
