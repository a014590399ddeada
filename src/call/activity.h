#pragma once

#include <atomic>
#include <cstdint>

namespace collectives::detail {

/// Counts a thread's steps into and out of waits that have a deadline of their own, so it is odd inside
/// one. That tells another thread whether this one is held up by a peer or by the application.
using Activity = std::atomic<std::uint64_t>;

/// Where the calling thread counts its steps, if anyone watches it.
inline constinit thread_local Activity* own_activity = nullptr;

/// Marks such a wait. One inside another, as from a callback, does not count.
class InCall {
 public:
  InCall() noexcept : activity_(own_activity) { step(nullptr); }
  InCall(const InCall&) = delete;
  InCall& operator=(const InCall&) = delete;
  ~InCall() { step(activity_); }

 private:
  void step(Activity* next) noexcept {
    if (activity_ == nullptr) return;
    activity_->fetch_add(1, std::memory_order_relaxed);
    own_activity = next;
  }

  Activity* activity_;
};

}  // namespace collectives::detail
