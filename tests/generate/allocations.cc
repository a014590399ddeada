#include "generate/allocations.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <new>

namespace {

std::array<std::atomic<collectives::detail::TimePoint>, 65536> allocation_times;
std::atomic<std::size_t> allocation_count;

void* allocate_and_note(std::size_t bytes) noexcept {
  allocation_times[allocation_count++ % allocation_times.size()] = collectives::detail::Clock::now();
  return std::malloc(std::max<std::size_t>(bytes, 1));
}

}  // namespace

std::size_t collectives::test::allocations_between(detail::TimePoint start, detail::TimePoint end) {
  return std::ranges::count_if(allocation_times,
                               [&](detail::TimePoint time) { return start < time && time < end; });
}

// A sanitizer has its own versions of all of these, which do not call each other.
void* operator new(std::size_t bytes) {
  if (void* memory = allocate_and_note(bytes)) return memory;
  throw std::bad_alloc();
}
void* operator new[](std::size_t bytes) { return operator new(bytes); }
void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept { return allocate_and_note(bytes); }
void* operator new[](std::size_t bytes, const std::nothrow_t&) noexcept { return allocate_and_note(bytes); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete[](void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }
void operator delete[](void* memory, std::size_t) noexcept { std::free(memory); }
