#include "checkpoint/storage.h"

#include <sys/mman.h>

#include "base/pages.h"
#include "cuda/device_task.h"

namespace collectives::detail {
namespace {

/// A huge page. Rounding up to it also lets a state whose size wavers keep its memory.
constexpr std::size_t storage_step = std::size_t{2} << 20;

std::size_t capacity_for(std::size_t size) {
  return size < storage_step / 2 ? size : (size + storage_step - 1) / storage_step * storage_step;
}

std::shared_ptr<void> allocate_for_gpu(std::size_t size, int device) {
  const Cuda& cuda = *load_cuda().cuda;
  const DeviceScope scope(cuda, device);
  std::shared_ptr<void> pinned = cuda.allocate_pinned(size);
  void* const address = pinned.get();
  return {address, [&cuda, device, mark = ForkMark(), pinned = std::move(pinned)](void*) mutable {
            if (mark.in_child()) return abandon(std::make_unique<std::shared_ptr<void>>(std::move(pinned)));
            try {
              // Freeing waits for all that the GPU is doing, which after a failure may never end.
              DeviceTask(cuda, device, [freed = std::move(pinned)] {}).wait_for(std::chrono::seconds(1));
            } catch (const std::exception&) {
              // Without a thread, it is already freed here.
            }
          }};
}

}  // namespace

bool Storage::fits(std::size_t size, Device source) const noexcept {
  return memory_.use_count() == 1 && capacity_for(size) == capacity_for(size_) && source == source_;
}

void Storage::prepare(std::size_t size, Device source) {
  if (!fits(size, source)) {
    const std::size_t capacity = capacity_for(size);
    *this = {};  // first, so that the two are never held together
    memory_ =
        source.is_cpu() ? HugePageArena().allocate(capacity) : allocate_for_gpu(capacity, source.index());
  }
  size_ = size;
  source_ = source;
}

void Storage::reserve(std::size_t size, Device source) {
  if (fits(size, source)) return;
  prepare(size, source);
  constexpr std::size_t smallest_page = 4096;
  for (std::size_t at = 0; at < size; at += smallest_page) bytes()[at] = {};
  set_aside();
}

void Storage::set_aside() noexcept {
  if (memory_.use_count() != 1) {
    *this = {};
  } else if (source_.is_cpu() && capacity_for(size_) >= storage_step) {
    ::madvise(memory_.get(), capacity_for(size_), MADV_FREE);
  }
}

}  // namespace collectives::detail
