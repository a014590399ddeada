// Zeroed private memory, aligned to a cache line. Running out of it is ErrorCode::system.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>

namespace collectives::detail {

std::size_t in_whole_pages(std::size_t bytes);

std::shared_ptr<void> allocate_zeroed(std::size_t bytes);

/// Address space of which only the small pages that are written take memory.
std::shared_ptr<void> allocate_sparse(std::size_t bytes);

/// Lays weights end to end in huge pages. Most matrices of a small model are smaller than one such page, so
/// rounding each up would waste much of the memory.
class HugePageArena {
 public:
  /// The memory may outlive the arena, and returns to the system as soon as it is dropped.
  std::shared_ptr<void> allocate(std::size_t bytes);

 private:
  std::mutex mutex_;
  std::weak_ptr<void> region_;
  std::byte* next_ = nullptr;
  std::size_t left_ = 0;
};

}  // namespace collectives::detail
