#include "groups/worker.h"

#include "core/thread.h"
#include "rendezvous/control/control_plane.h"

namespace collectives::detail {
namespace {

/// Also destroys the task, since what it captured may be the submitter's again once it has finished.
std::exception_ptr attempt(std::function<void()>& task) noexcept {
  try {
    std::exchange(task, nullptr)();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

constinit thread_local Worker* Worker::current = nullptr;

Worker::~Worker() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  finish_thread(thread_);
}

std::shared_ptr<Completion> Worker::submit(std::function<void()> task, bool from_coordinator) {
  auto completion = std::make_shared<Completion>();
  if (current == this && in_task_) {
    completion->finish(attempt(task));
    return completion;
  }
  {
    const std::lock_guard lock(mutex_);
    if (!thread_.joinable()) thread_ = start_thread("coll-async", [this] { run(); });
    queue_.push_back({std::move(task), completion, from_coordinator});
    if (from_coordinator) ++from_coordinator_;
    ++unfinished_;
  }
  changed_.notify_all();
  return completion;
}

void Worker::run() {
  current = this;
  own_activity = &steps_;
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Task task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    in_task_ = true;
    const std::exception_ptr error = attempt(task.run);
    in_task_ = false;
    task.completion->finish(error);
    task.completion.reset();
    lock.lock();
    steps_ += 2;
    if (task.from_coordinator) --from_coordinator_;
    --unfinished_;
    changed_.notify_all();
  }
}

bool Worker::drain(Milliseconds timeout, const std::function<bool()>& give_up) {
  std::unique_lock lock(mutex_);
  std::uint64_t steps = steps_;
  TimePoint deadline = deadline_after(timeout);
  while (!changed_.wait_for(lock, std::min(timeout, ControlPlane::tick_period),
                            [this] { return unfinished_ == 0; })) {
    const std::uint64_t now = steps_;
    if (std::exchange(steps, now) != now || now % 2 == 1) deadline = deadline_after(timeout);
    if (give_up() || Clock::now() >= deadline) return false;
  }
  return true;
}

}  // namespace collectives::detail
