#include "core/completion.h"

#include <collectives/work.h>

#include "core/errors.h"
#include "core/log.h"

namespace collectives {
namespace detail {
namespace {

void call(const Completion::Callback& callback, const std::exception_ptr& error) noexcept {
  try {
    callback(error);
  } catch (...) {
    Logger().write(LogLevel::warn, "a completion callback threw an exception, which is ignored");
  }
}

/// The operation whose callbacks this thread is running. They may use or drop its Work.
thread_local const Completion* finishing = nullptr;

bool settle(const std::shared_ptr<Completion>& completion, TimePoint until) {
  if (!completion) return true;
  if (completion->in_forked_child()) throw_invalid("a forked child cannot use its parent's Work");
  if (finishing != completion.get() && !completion->wait_until(until)) return false;
  if (completion->error()) std::rethrow_exception(completion->error());
  return true;
}

void drop(std::shared_ptr<Completion>& completion) noexcept {
  if (!completion) return;
  if (completion->in_forked_child()) {
    abandon(std::move(completion));
  } else if (finishing != completion.get()) {
    completion->wait_until(deadline_after(no_timeout));
  }
}

}  // namespace

bool Completion::wait_until(TimePoint until) {
  if (finished()) return true;
  std::unique_lock lock(mutex_);
  return changed_.wait_until(lock, until, [this] { return finished(); });
}

void Completion::finish(const std::exception_ptr& error) noexcept {
  std::unique_lock lock(mutex_);
  error_ = error;
  while (!callbacks_.empty()) {
    std::vector<Callback> callbacks = std::exchange(callbacks_, {});
    lock.unlock();
    const Completion* outer = std::exchange(finishing, this);
    for (const Callback& callback : callbacks) call(callback, error);
    callbacks.clear();
    finishing = outer;
    lock.lock();
  }
  finished_.store(true, std::memory_order_release);
  changed_.notify_all();
}

void Completion::on_finish(Callback callback) {
  {
    const std::lock_guard lock(mutex_);
    if (!finished()) return callbacks_.push_back(std::move(callback));
  }
  call(callback, error_);
}

}  // namespace detail

Work::Work(std::shared_ptr<detail::Completion> completion) noexcept : completion_(std::move(completion)) {}

Work& Work::operator=(Work&& other) noexcept {
  if (this != &other) {
    detail::drop(completion_);
    completion_ = std::move(other.completion_);
  }
  return *this;
}

Work::~Work() { detail::drop(completion_); }

void Work::wait() { detail::settle(completion_, detail::deadline_after(no_timeout)); }

void Work::wait(Stream stream) {
  if (!completion_ || completion_->in_forked_child() || !completion_->order_before(stream)) wait();
}

bool Work::wait_for(std::chrono::nanoseconds duration) {
  return detail::settle(completion_, detail::Clock::now() + std::clamp<std::chrono::nanoseconds>(
                                                                duration, {}, detail::longest_timeout));
}

bool Work::test() { return wait_for({}); }

void Work::on_completion(std::function<void(std::exception_ptr)> callback) {
  if (!callback) detail::throw_invalid("the completion callback is empty");
  if (completion_) {
    completion_->on_finish(std::move(callback));
  } else {
    detail::call(callback, nullptr);
  }
}

}  // namespace collectives
