#include "devices/workers.h"

#include <collectives/task_group.h>

#include <algorithm>
#include <atomic>

namespace blob {

class Workers::Turn {
 public:
  explicit Turn(Workers& workers) : workers_(workers) {
    std::unique_lock lock(workers_.mutex_);
    workers_.freed_.wait(lock, [this] { return workers_.working_ < workers_.threads_; });
    ++workers_.working_;
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    const std::lock_guard lock(workers_.mutex_);
    --workers_.working_;
    workers_.freed_.notify_one();
  }

 private:
  Workers& workers_;
};

void Workers::for_each(std::size_t count, std::size_t grain,
                       const std::function<void(std::size_t, std::size_t)>& body) {
  std::atomic<std::size_t> next = 0;
  const std::function<void()> work = [&] {
    const Turn turn(*this);
    for (std::size_t first = 0; (first = next.fetch_add(grain)) < count;)
      body(first, std::min(first + grain, count));
  };
  collectives::compute::TaskGroup helpers;
  for (std::size_t thread = 1; thread < threads_ && thread * grain < count; ++thread) helpers.run(work);
  work();
  helpers.wait();
}

}  // namespace blob
