#include "base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/errors.h"
#include "base/sizes.h"

namespace collectives::detail {
namespace {

/// Below this, a system call and the rest of a page are too much to pay.
constexpr std::size_t least_mapped_bytes = std::size_t{128} << 10;
constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;
/// Each region leaves part of one huge page unused, which is under 2% of it.
constexpr std::size_t least_region_bytes = std::size_t{128} << 20;

std::shared_ptr<void> map_pages(std::size_t bytes, int flags) {
  void* address = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  if (address == MAP_FAILED) throw_errno(fmt::format("allocate {} bytes", bytes));
  return {address, [bytes](void* mapped) { ::munmap(mapped, bytes); }};
}

}  // namespace

std::size_t in_whole_pages(std::size_t bytes) {
  return round_up(bytes, static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)));
}

std::shared_ptr<void> allocate_zeroed(std::size_t bytes) {
  if (bytes >= least_mapped_bytes) return map_pages(bytes, 0);
  void* address = nullptr;
  if (const int error = ::posix_memalign(&address, 64, bytes)) {
    throw_errno(fmt::format("allocate {} bytes", bytes), error);
  }
  return {std::memset(address, 0, bytes), [](void* allocated) { std::free(allocated); }};
}

std::shared_ptr<void> allocate_sparse(std::size_t bytes) {
  std::shared_ptr<void> pages = map_pages(bytes, MAP_NORESERVE);
  ::madvise(pages.get(), bytes, MADV_NOHUGEPAGE);
  return pages;
}

std::shared_ptr<void> HugePageArena::allocate(std::size_t bytes) {
  if (bytes < least_mapped_bytes) return allocate_zeroed(bytes);
  bytes = in_whole_pages(bytes);

  const std::lock_guard lock(mutex_);
  std::shared_ptr<void> region = region_.lock();
  if (!region || bytes > left_) {
    std::size_t space = std::max(bytes, least_region_bytes) + huge_page_bytes;
    region = map_pages(space, 0);
    ::madvise(region.get(), space, MADV_HUGEPAGE);
    void* start = region.get();
    next_ = static_cast<std::byte*>(std::align(huge_page_bytes, bytes, start, space));
    left_ = space;
    region_ = region;
  }
  left_ -= bytes;
  return {std::exchange(next_, next_ + bytes), [region, bytes](void* part) mutable {
            ::madvise(part, bytes, MADV_DONTNEED);
            region.reset();
          }};
}

}  // namespace collectives::detail
