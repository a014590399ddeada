#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "call/activity.h"
#include "call/completion.h"

namespace collectives::detail {

class Group;

/// The group whose Work's callback this thread is running, if any. The variable's address names the thread.
inline constinit thread_local const Group* calling_back = nullptr;

class InCallback {
 public:
  explicit InCallback(const Group* group) noexcept : outer_(std::exchange(calling_back, group)) {}
  InCallback(const InCallback&) = delete;
  InCallback& operator=(const InCallback&) = delete;
  ~InCallback() { calling_back = outer_; }

 private:
  const Group* outer_;
};

/// The thread behind Communicator::async(), which exists while it has had tasks lately.
class Worker {
 public:
  /// Every Work is waited for before its group goes, so nothing is queued by now.
  ~Worker();

  /// A task has finished once the calls that it left on streams have too, in whichever group. The next task
  /// does not wait for those.
  static bool in_task() noexcept { return current != nullptr && current->task_ != nullptr; }
  /// From a task. `call` can be waited for while `group` lives, and has finished once that is gone.
  static void add_to_task(const std::weak_ptr<void>& group, const std::shared_ptr<Completion>& call);

  /// A task that a task submits runs at once, which is where it belongs in the order. A coordinator's
  /// task may use its device group as well.
  std::shared_ptr<Completion> submit(std::function<void()> task, bool from_coordinator);
  bool has_coordinator_tasks() const noexcept {
    return from_coordinator_.load(std::memory_order_acquire) != 0;
  }
  bool has_tasks() const noexcept { return unfinished_.load(std::memory_order_acquire) != 0; }
  bool is_this_thread() const noexcept { return current == this; }

  /// Whether the calling thread must wait for the queue before it uses the group.
  bool is_ahead() const noexcept { return has_tasks() && current != this; }
  /// Waits until the queue is empty. Returns false if a task spends `timeout` outside the library, or
  /// if `give_up` says so.
  bool drain(Milliseconds timeout, const std::function<bool()>& give_up);

 private:
  class TaskCompletion;

  struct Task {
    std::function<void()> run;
    std::shared_ptr<TaskCompletion> completion;
    bool from_coordinator;
  };

  static constinit thread_local Worker* current;

  void run();
  void await_task(std::unique_lock<std::mutex>& lock);
  void execute(Task& task);

  std::atomic<std::size_t> unfinished_{0};
  std::atomic<std::size_t> from_coordinator_{0};
  TaskCompletion* task_ = nullptr;  // null in a callback; the thread's own
  Activity steps_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> queue_;
  bool stopping_ = false;
  bool is_running_ = false;
  std::thread thread_;
};

}  // namespace collectives::detail
