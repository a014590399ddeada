#pragma once

#include <chrono>
#include <functional>

namespace collectives {

namespace detail {
class Watch;
}

/// Lets an interpreter run its signal handlers during a long call. For as long as this object exists, a call
/// of this thread that waits for another rank runs `callback` at least every 100 ms. A call that ends within
/// 50 ms never does. Of several such objects on a thread, only the newest counts.
///
/// The callback must not throw. It may use other groups, but on the group that is waiting it may call only
/// what any thread may, such as abort().
class WhileWaiting {
 public:
  explicit WhileWaiting(std::function<void()> callback) noexcept;
  WhileWaiting(const WhileWaiting&) = delete;
  WhileWaiting& operator=(const WhileWaiting&) = delete;
  ~WhileWaiting();

 private:
  friend class detail::Watch;

  std::function<void()> callback_;
  WhileWaiting* outer_;
  std::chrono::steady_clock::time_point due_{};
};

}  // namespace collectives
