#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

namespace blob {

/// Spreads loops over threads. However many callers there are, only `threads` work at a time.
class Workers {
 public:
  explicit Workers(int threads) : threads_(static_cast<std::size_t>(threads)) {}

  /// Calls body(first, last) on runs of at most `grain` that make up 0 to `count`, and throws what it throws.
  void for_each(std::size_t count, std::size_t grain,
                const std::function<void(std::size_t first, std::size_t last)>& body);

 private:
  class Turn;

  std::size_t threads_;
  std::mutex mutex_;
  std::condition_variable freed_;
  std::size_t working_ = 0;
};

}  // namespace blob
