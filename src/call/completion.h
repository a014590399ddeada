#pragma once

#include <collectives/types.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "base/clock.h"

namespace collectives::detail {

/// The end of an operation. Whoever runs it calls finish() once, when it is done with the operation's
/// buffers.
class Completion {
 public:
  using Callback = std::function<void(std::exception_ptr)>;

  virtual ~Completion() = default;

  /// Returns whether the operation finished before `until`. The operation's own deadline finishes it
  /// with an error. An override may lend the waiting thread to the operation.
  virtual bool wait_until(TimePoint until);
  /// Orders later work on `stream` after the operation. Returns false if only waiting for it can.
  virtual bool order_before(Stream /*stream*/) { return false; }

  bool finished() const noexcept { return finished_.load(std::memory_order_acquire); }
  /// Valid once finished.
  const std::exception_ptr& error() const noexcept { return error_; }
  /// Whether the calling thread is running its callbacks, for which waiting would never end.
  bool is_calling_back() const noexcept;

  /// Runs the callbacks before it releases any waiter, so they have run when a wait returns.
  void finish(const std::exception_ptr& error = nullptr) noexcept;
  /// An exception from `callback` is logged.
  void on_finish(Callback callback);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> finished_{false};
  std::exception_ptr error_;
  std::vector<Callback> callbacks_;
};

}  // namespace collectives::detail
