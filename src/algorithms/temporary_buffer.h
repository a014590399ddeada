#pragma once

#include <memory>

#include "base/memory.h"

namespace collectives::detail {

/// Uninitialised memory for the length of a call. The process keeps a few spare blocks, so an idle group
/// holds none, and a call like the last one allocates nothing and touches no new page.
class TemporaryBuffer {
 public:
  TemporaryBuffer() = default;
  explicit TemporaryBuffer(std::size_t size);

  MutableBytes bytes() const noexcept { return bytes_; }
  std::byte* data() const noexcept { return bytes_.data(); }

  struct Block;

 private:
  struct KeepAsSpare {
    void operator()(Block* block) const noexcept;
  };

  std::unique_ptr<Block, KeepAsSpare> block_;
  MutableBytes bytes_;
};

}  // namespace collectives::detail
