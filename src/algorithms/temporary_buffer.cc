#include "algorithms/temporary_buffer.h"

#include <array>
#include <atomic>
#include <bit>

namespace collectives::detail {

struct TemporaryBuffer::Block {
  std::size_t capacity = 0;
  std::unique_ptr<std::byte[]> memory;
};

namespace {

/// There is no lock and no destructor, so a call may come after fork() or during exit().
constinit std::array<std::atomic<TemporaryBuffer::Block*>, 8> spare_blocks{};

}  // namespace

TemporaryBuffer::TemporaryBuffer(std::size_t size) {
  if (size == 0) return;
  for (std::atomic<Block*>& spare : spare_blocks) {
    block_.reset(spare.exchange(nullptr, std::memory_order_acquire));
    if (block_) break;
  }
  if (!block_) block_.reset(new Block);
  if (block_->capacity < size) {
    block_->memory = std::make_unique_for_overwrite<std::byte[]>(std::bit_ceil(size));
    block_->capacity = std::bit_ceil(size);
  }
  bytes_ = {block_->memory.get(), size};
}

void TemporaryBuffer::KeepAsSpare::operator()(Block* block) const noexcept {
  for (std::atomic<Block*>& spare : spare_blocks) {
    Block* none = nullptr;
    if (spare.compare_exchange_strong(none, block, std::memory_order_release, std::memory_order_relaxed))
      return;
  }
  delete block;
}

}  // namespace collectives::detail
