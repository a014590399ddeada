#include "call/completion.h"

#include <utility>

#include "base/errors.h"
#include "base/log.h"

namespace collectives::detail {
namespace {

void call(const Completion::Callback& callback, const std::exception_ptr& error) noexcept {
  try {
    callback(error);
  } catch (...) {
    Logger().write(LogLevel::error, "a completion callback threw: " + message_of(std::current_exception()));
  }
}

/// The operation whose callbacks this thread is running. They may use or drop its Work.
thread_local const Completion* finishing = nullptr;

}  // namespace

bool Completion::is_calling_back() const noexcept { return finishing == this; }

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

}  // namespace collectives::detail
