#pragma once

#include <collectives/buffer.h>

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace collectives {

/// Zeroed, page-aligned CPU memory from Communicator::allocate_shared() or share_with(). It is a shared
/// handle, and may outlive its group.
class SharedMemory {
 public:
  SharedMemory() noexcept = default;

  void* data() const noexcept { return data_.get(); }
  std::size_t size_bytes() const noexcept { return data_ ? size_bytes_ : 0; }
  /// As many whole elements as fit.
  template <Element T>
  std::span<T> as() const noexcept {
    return {static_cast<T*>(data()), size_bytes() / sizeof(T)};
  }
  /// The memory that a peer got from the same share_with(). It is empty for a peer on another host, for any
  /// other rank, and for memory from allocate_shared().
  std::span<const std::byte> of_peer(int rank) const noexcept;

 private:
  friend class Communicator;
  SharedMemory(std::shared_ptr<std::byte> data, std::size_t size_bytes) noexcept
      : data_(std::move(data)), size_bytes_(size_bytes) {}

  std::shared_ptr<std::byte> data_;
  std::size_t size_bytes_ = 0;
  std::vector<std::pair<int, std::span<const std::byte>>> peers_;  // data_ keeps them mapped
};

}  // namespace collectives
