#pragma once

#include <memory>

#include "base/memory.h"

namespace collectives::detail {

/// Host memory that one save after another writes, since fresh pages take far longer to fill than used ones.
/// Copies share it, and it is used again only if there is none.
class Storage {
 public:
  /// Makes it `size` bytes of anything, pinned if `source` is a GPU. Every byte that is to be read must be
  /// written first, since the system may otherwise still take its page.
  void prepare(std::size_t size, Device source = Device::cpu());
  /// prepare() and set_aside(), with every page in place.
  void reserve(std::size_t size, Device source);
  /// Gives up its contents. The system takes the pages back if it needs them, unless they are pinned.
  void set_aside() noexcept;

  MutableBytes bytes() const noexcept { return {static_cast<std::byte*>(memory_.get()), size_}; }
  const std::shared_ptr<void>& owner() const noexcept { return memory_; }

 private:
  bool fits(std::size_t size, Device source) const noexcept;

  std::shared_ptr<void> memory_;
  std::size_t size_ = 0;
  Device source_ = Device::cpu();
};

}  // namespace collectives::detail
