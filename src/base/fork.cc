#include "base/fork.h"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <vector>

namespace collectives::detail {

std::atomic<unsigned> fork_depth{0};

namespace {

struct Registry {
  std::mutex mutex;
  std::vector<bool> is_private;  // by descriptor
  std::vector<std::shared_ptr<void>> abandoned;
};

Registry& registry();

void after_fork_in_child() {
  Registry& state = registry();
  for (std::size_t fd = 0; fd < state.is_private.size(); ++fd) {
    if (state.is_private[fd]) ::close(static_cast<int>(fd));
  }
  state.is_private.clear();
  fork_depth.fetch_add(1, std::memory_order_relaxed);
  state.mutex.unlock();
}

Registry& registry() {
  // Never destroyed: a group held in a static variable may outlive every other static.
  static Registry* const state = [] {
    auto* made = new Registry;
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); }, after_fork_in_child);
    return made;
  }();
  return *state;
}

}  // namespace

ForkMark::ForkMark() : depth_(fork_depth.load(std::memory_order_relaxed)) { registry(); }

void close_in_children(int fd) {
  Registry& state = registry();
  const std::lock_guard lock(state.mutex);
  const auto index = static_cast<std::size_t>(fd);
  if (state.is_private.size() <= index) state.is_private.resize(index + 1);
  state.is_private[index] = true;
}

void abandon(std::shared_ptr<void> object) noexcept {
  Registry& state = registry();
  const std::lock_guard lock(state.mutex);
  state.abandoned.push_back(std::move(object));
}

void close_private(int fd) noexcept {
  Registry& state = registry();
  const std::lock_guard lock(state.mutex);
  state.is_private[static_cast<std::size_t>(fd)] = false;
  ::close(fd);
}

}  // namespace collectives::detail
