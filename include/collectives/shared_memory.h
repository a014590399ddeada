#pragma once

#include <collectives/buffer.h>

#include <cstddef>
#include <memory>
#include <span>

namespace collectives {

/// Zeroed, page-aligned CPU memory from Communicator::allocate_shared(). It is a shared handle, and may
/// outlive its group.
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

 private:
  friend class Communicator;
  SharedMemory(std::shared_ptr<std::byte> data, std::size_t size_bytes) noexcept
      : data_(std::move(data)), size_bytes_(size_bytes) {}

  std::shared_ptr<std::byte> data_;
  std::size_t size_bytes_ = 0;
};

}  // namespace collectives
