// Independent tasks that run at once and fail together. Link to collectives::compute.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <stop_token>

namespace collectives::compute {

/// Runs tasks on threads of its own, which it starts as they are needed and keeps until it is destroyed.
///
/// The first task to throw cancels the group: tasks that have not started never do, nor those added before
/// wait() returns, and running ones see a request on their std::stop_token. Any thread, a task's included,
/// may call run() and cancel().
class TaskGroup {
 public:
  /// At most `max_concurrency` tasks run at a time, starting in the order added. 0 is no limit, so that tasks
  /// may wait for each other.
  explicit TaskGroup(std::size_t max_concurrency = 0);
  TaskGroup(const TaskGroup&) = delete;
  TaskGroup& operator=(const TaskGroup&) = delete;
  /// Cancels, and waits for the running tasks. An error that wait() has not thrown is logged.
  ~TaskGroup();

  /// Adds a task, without waiting for it to start.
  void run(std::function<void()> task);
  void run(std::function<void(std::stop_token)> task);
  /// Cancels as an error does, but gives wait() nothing to throw.
  void cancel();
  /// Waits until every task has ended and been destroyed, and rethrows the first error. The group is then as
  /// new. A task that waits for its own group gets invalid_argument.
  void wait();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace collectives::compute
