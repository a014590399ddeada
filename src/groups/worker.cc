#include "groups/worker.h"

#include <algorithm>

#include "base/thread.h"
#include "control/control_plane.h"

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

class Worker::TaskCompletion final : public Completion, public std::enable_shared_from_this<TaskCompletion> {
 public:
  struct StreamCall {
    std::weak_ptr<void> group;
    std::shared_ptr<Completion> completion;
  };

  /// The function has returned, or thrown `error`.
  void end(const std::exception_ptr& error) {
    first_error_ = error;
    has_thrown_ = error != nullptr;
    unfinished_ = calls.size() + 1;
    for (const StreamCall& call : calls) {
      call.completion->on_finish(
          [self = shared_from_this()](const std::exception_ptr& failure) { self->count_down(failure); });
    }
    count_down(nullptr);
    returned_.finish();
  }

  bool wait_until(TimePoint until) override {
    if (finished()) return true;
    // A caller that polls may have the only core on which the task can start.
    if (!has_started.load(std::memory_order_relaxed) && until <= Clock::now()) std::this_thread::yield();
    if (!returned_.wait_until(until)) return false;
    for (const auto& [group, completion] : calls) {
      if (const auto alive = group.lock(); alive && !completion->wait_until(until)) return false;
    }
    return Completion::wait_until(until);
  }

  bool order_before(Stream stream) override {
    if (finished()) return false;
    returned_.wait_until(deadline_after(no_timeout));
    return !finished() && !has_thrown_ && std::ranges::all_of(calls, [&](const StreamCall& call) {
      const auto alive = call.group.lock();
      return alive && call.completion->order_before(stream);
    });
  }

  std::atomic<bool> has_started{false};
  /// The worker's until the function has returned.
  std::vector<StreamCall> calls;

 private:
  void count_down(const std::exception_ptr& error) {
    std::unique_lock lock(mutex_);
    if (!first_error_) first_error_ = error;
    if (--unfinished_ != 0) return;
    lock.unlock();
    finish(first_error_);
  }

  Completion returned_;
  bool has_thrown_ = false;
  std::mutex mutex_;
  std::size_t unfinished_ = 0;
  std::exception_ptr first_error_;
};

constinit thread_local Worker* Worker::current = nullptr;

void Worker::add_to_task(const std::weak_ptr<void>& group, const std::shared_ptr<Completion>& call) {
  current->task_->calls.push_back({group, call});
}

void Worker::execute(Task& task) {
  TaskCompletion* const outer = std::exchange(task_, task.completion.get());
  task_->has_started.store(true, std::memory_order_relaxed);
  const std::exception_ptr error = attempt(task.run);
  task_ = outer;
  if (outer != nullptr) std::ranges::copy(task.completion->calls, std::back_inserter(outer->calls));
  std::exchange(task.completion, nullptr)->end(error);
}

Worker::~Worker() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  finish_thread(thread_);
}

std::shared_ptr<Completion> Worker::submit(std::function<void()> task, bool from_coordinator) {
  auto completion = std::make_shared<TaskCompletion>();
  if (current == this && in_task() && calling_back == nullptr) {
    Task nested{std::move(task), completion, from_coordinator};
    execute(nested);
    return completion;
  }
  {
    const std::lock_guard lock(mutex_);
    if (!is_running_) {
      finish_thread(thread_);
      thread_ = start_thread("coll-async", [this] { run(); });
      is_running_ = true;
    }
    queue_.push_back({std::move(task), completion, from_coordinator});
    if (from_coordinator) ++from_coordinator_;
    ++unfinished_;
  }
  changed_.notify_all();
  return completion;
}

// Otherwise async() would often return only once its task had ended.
void Worker::await_task(std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  {
    const WakesWithoutPreempting scope;
    std::unique_lock waiting(mutex_);
    changed_.wait_for(waiting, idle_thread_lifetime, [this] { return stopping_ || !queue_.empty(); });
  }
  lock.lock();
}

void Worker::run() {
  current = this;
  own_activity = &steps_;
  std::unique_lock lock(mutex_);
  while (true) {
    if (queue_.empty()) await_task(lock);
    is_running_ = !queue_.empty();
    if (!is_running_) return;
    Task task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    execute(task);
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
