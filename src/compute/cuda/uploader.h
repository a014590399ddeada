#pragma once

#include <array>

#include "base/memory.h"
#include "compute/cuda/queue.h"

namespace collectives::detail {

/// Copies to the device through a ring of pinned memory. The source is free on return, and the caller waits
/// for the stream only when the ring is full of copies that have not run.
class Uploader {
 public:
  /// The queue must outlive it, and be waited for before it is destroyed.
  explicit Uploader(GpuQueue& queue);

  void upload(Bytes from, void* to);

 private:
  static constexpr std::size_t segment_bytes = std::size_t{512} << 10;
  static constexpr std::size_t segments = 8;

  void start_next_segment();

  GpuQueue& queue_;
  std::mutex mutex_;
  std::shared_ptr<std::byte> ring_;
  /// Each follows the last copy from its segment.
  std::array<Event, segments> drained_;
  std::size_t segment_ = 0;
  std::size_t used_ = 0;
};

}  // namespace collectives::detail
