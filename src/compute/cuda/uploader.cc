#include "compute/cuda/uploader.h"

namespace collectives::detail {

Uploader::Uploader(GpuQueue& queue) : queue_(queue) {
  const Gpu& gpu = queue_.gpu();
  ring_ = gpu.own(gpu.cuda().allocate_pinned(segments * segment_bytes));
  for (Event& event : drained_) event = gpu.own(gpu.cuda().make_event(false));
}

void Uploader::upload(Bytes from, void* to) {
  constexpr std::size_t alignment = 64;
  const std::lock_guard lock(mutex_);
  for (std::size_t offset = 0; offset < from.size(); offset += segment_bytes) {
    const Bytes piece = slice(from, offset, segment_bytes);
    if (used_ + piece.size() > segment_bytes) start_next_segment();
    std::byte* const staged = ring_.get() + segment_ * segment_bytes + used_;
    copy_bytes(staged, piece);
    used_ += (piece.size() + alignment - 1) / alignment * alignment;
    const GpuQueue::Turn turn(queue_);
    queue_.gpu().cuda().copy(static_cast<std::byte*>(to) + offset, staged, piece.size(), turn.stream());
  }
}

void Uploader::start_next_segment() {
  const Gpu& gpu = queue_.gpu();
  const Gpu::Scope scope(gpu);
  {
    const GpuQueue::Turn turn(queue_);
    gpu.cuda().record(drained_[segment_], turn.stream());
  }
  const std::size_t next = (segment_ + 1) % segments;
  gpu.check(gpu.calls().cudaEventSynchronize(static_cast<cudaEvent_t>(drained_[next].get())),
            "finish a copy");
  segment_ = next;
  used_ = 0;
}

}  // namespace collectives::detail
