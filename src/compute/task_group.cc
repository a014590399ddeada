#include <collectives/task_group.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/log.h"
#include "base/thread.h"

namespace collectives::compute {

/// Tasks, their destructors and stop callbacks may all call the group, so none of them runs under the mutex.
class TaskGroup::State {
 public:
  using Task = std::function<void(std::stop_token)>;

  explicit State(std::size_t max_concurrency) : max_concurrency_(max_concurrency) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  void run(Task task) {
    std::list<Task> added;
    added.push_back(std::move(task));
    const std::lock_guard lock(mutex_);
    if (cancelled_) return;
    const bool all_taken = running_ + queue_.size() >= threads_.size();
    if (all_taken && (max_concurrency_ == 0 || threads_.size() < max_concurrency_)) add_thread();
    queue_.splice(queue_.end(), added);
    has_work_.notify_one();
  }

  void cancel(std::exception_ptr error) noexcept {
    std::list<Task> dropped;
    std::unique_lock lock(mutex_);
    if (!error_) error_ = std::move(error);
    cancelled_ = true;
    dropped.swap(queue_);
    ++cancelling_;
    lock.unlock();
    stop_.request_stop();
    dropped.clear();
    lock.lock();
    --cancelling_;
    became_idle_.notify_all();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    if (std::ranges::count(threads_, std::this_thread::get_id(), &std::thread::get_id) != 0) {
      detail::throw_invalid("a task called wait() on its own TaskGroup, which would never return");
    }
    became_idle_.wait(lock, [this] { return running_ == 0 && cancelling_ == 0 && queue_.empty(); });
    if (!cancelled_) return;
    stop_ = std::stop_source();
    cancelled_ = false;
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  void close() noexcept {
    cancel(nullptr);
    {
      const std::lock_guard lock(mutex_);
      closed_ = true;
    }
    has_work_.notify_all();
    for (std::thread& thread : threads_) thread.join();
    if (error_) log_untaken_error();
  }

 private:
  void log_untaken_error() const noexcept {
    const auto log = [](const char* what) {
      detail::Logger().write(
          LogLevel::error,
          fmt::format("a TaskGroup was destroyed without wait(), and a task had failed: {}", what));
    };
    try {
      std::rethrow_exception(error_);
    } catch (const std::exception& error) {
      log(error.what());
    } catch (...) {
      log("its exception is no std::exception");
    }
  }

  /// Not start_thread(): tasks are the user's code, and the library must not take their threads for its own.
  void add_thread() {
    const detail::SignalsBlocked blocked;
    try {
      threads_.emplace_back([this] { serve(); });
    } catch (const std::system_error& error) {
      detail::throw_errno("start a thread for a task", error.code().value());
    }
  }

  void serve() noexcept {
    std::unique_lock lock(mutex_);
    for (;;) {
      has_work_.wait(lock, [this] { return closed_ || !queue_.empty(); });
      if (closed_) return;
      std::list<Task> taken;
      taken.splice(taken.end(), queue_, queue_.begin());
      ++running_;
      lock.unlock();
      try {
        taken.front()(stop_.get_token());
      } catch (...) {
        cancel(std::current_exception());
      }
      taken.clear();
      lock.lock();
      if (--running_ == 0) became_idle_.notify_all();
    }
  }

  const std::size_t max_concurrency_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable became_idle_;
  std::list<Task> queue_;
  std::vector<std::thread> threads_;
  std::size_t running_ = 0;
  std::size_t cancelling_ = 0;
  bool cancelled_ = false;
  bool closed_ = false;
  std::exception_ptr error_;
  std::stop_source stop_;  // replaced only while nothing is running or cancelling
};

TaskGroup::TaskGroup(std::size_t max_concurrency) : state_(std::make_unique<State>(max_concurrency)) {}

TaskGroup::~TaskGroup() { state_->close(); }

void TaskGroup::run(std::function<void()> task) {
  run(task ? State::Task([task = std::move(task)](const std::stop_token&) { task(); }) : State::Task());
}

void TaskGroup::run(std::function<void(std::stop_token)> task) {
  if (!task) detail::throw_invalid("TaskGroup::run: the task is an empty function");
  state_->run(std::move(task));
}

void TaskGroup::cancel() { state_->cancel(nullptr); }

void TaskGroup::wait() { state_->wait(); }

}  // namespace collectives::compute
