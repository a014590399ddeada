#include "base/fd.h"

#include <poll.h>
#include <unistd.h>

#include "base/errors.h"

namespace collectives::detail {

Fd::~Fd() {
  if (fd_ < 0) return;
  if (!private_to_) {
    ::close(fd_);
  } else if (!private_to_->in_child()) {
    close_private(fd_);
  }
}

Fd Fd::make_private(int fd) {
  Fd owner(fd);
  if (owner) {
    close_in_children(fd);
    owner.private_to_.emplace();
  }
  return owner;
}

bool wait_ready(int fd, short events, TimePoint deadline) {
  pollfd entry{.fd = fd, .events = events, .revents = 0};
  while (true) {
    const Milliseconds slice = std::min<Milliseconds>(time_left(deadline), std::chrono::hours(1));
    const int ready = ::poll(&entry, 1, static_cast<int>(slice.count()));
    if (ready > 0) return true;
    if (ready < 0 && errno != EINTR) throw_errno("wait for a descriptor");
    if (Clock::now() >= deadline) return false;
  }
}

}  // namespace collectives::detail
