// What happens to the library's objects in a forked child. This is the only process-wide state, because
// fork() is a process-wide event.
#pragma once

#include <atomic>
#include <memory>

namespace collectives::detail {

/// How many forks lie between the first process and this one.
extern std::atomic<unsigned> fork_depth;

/// Remembers the process that made it. Asking takes no system call.
class ForkMark {
 public:
  ForkMark();
  bool in_child() const noexcept { return depth_ != fork_depth.load(std::memory_order_relaxed); }

 private:
  unsigned depth_;
};

/// Has forked children close `fd`, so that peers see it close when this process dies.
void close_in_children(int fd);
/// Closes a descriptor that was passed to close_in_children().
void close_private(int fd) noexcept;

/// Keeps an object from ever being destroyed. A forked child has none of its parent's threads and must
/// not speak for it, so it leaves alone whatever owns threads or sockets.
void abandon(std::shared_ptr<void> object) noexcept;

}  // namespace collectives::detail
