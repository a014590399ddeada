// Prints the bytes per second at which two threads together read memory that no cache holds.
#include <fmt/core.h>
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <barrier>
#include <cstdint>
#include <cstdlib>
#include <future>
#include <memory>
#include <span>

#include "base/clock.h"
#include "launch/cores.h"

namespace {

using collectives::detail::Clock;

constexpr std::size_t own_bytes = std::size_t{512} << 20;
constexpr std::size_t huge_page = std::size_t{2} << 20;
constexpr std::size_t line_bytes = 64;
constexpr std::size_t prefetch_bytes = 8192;

/// The bytes hold ones, so this returns how many of them it brought in.
std::size_t read_lines(std::span<const std::uint8_t> bytes, std::size_t streams, bool prefetches) {
  // Streams a power of two apart would compete for the same cache sets.
  const std::size_t length = bytes.size() / streams - prefetch_bytes - 73 * line_bytes;
  std::size_t lines = 0;
  for (std::size_t at = 0; at < length; at += line_bytes) {
    for (std::size_t stream = 0; stream < streams; ++stream) {
      if (prefetches) __builtin_prefetch(&bytes[stream * length + at + prefetch_bytes]);
      lines += bytes[stream * length + at];
    }
  }
  return lines * line_bytes;
}

/// Twice this thread's best rate. Each pass lasts until both threads have finished it.
double measure_on(int cpu, std::barrier<>& both) {
  cpu_set_t own;
  CPU_ZERO(&own);
  CPU_SET(cpu, &own);
  ::sched_setaffinity(0, sizeof own, &own);
  const std::unique_ptr<void, void (*)(void*)> memory(std::aligned_alloc(huge_page, own_bytes), std::free);
  if (!memory) {
    both.arrive_and_drop();
    throw std::bad_alloc();
  }
  ::madvise(memory.get(), own_bytes, MADV_HUGEPAGE);
  const std::span bytes(static_cast<std::uint8_t*>(memory.get()), own_bytes);
  std::ranges::fill(bytes, 1);

  // Which way of reading is fastest depends on the machine.
  double best = 0;
  for (const std::size_t streams : {1, 2, 4, 8, 1, 2, 4, 8}) {
    for (const bool prefetches : {false, true}) {
      const auto start = Clock::now();
      both.arrive_and_wait();
      const auto read = static_cast<double>(read_lines(bytes, streams, prefetches));
      both.arrive_and_wait();
      best = std::max(best, 2 * read / std::chrono::duration<double>(Clock::now() - start).count());
    }
  }
  return best;
}

}  // namespace

int main() {
  const auto cores = collectives::detail::allowed_cores();
  std::barrier both(2);
  auto first = std::async(std::launch::async, measure_on, cores.at(0)[0], std::ref(both));
  auto last = std::async(std::launch::async, measure_on, cores.back()[0], std::ref(both));
  fmt::print("{:.0f}\n", std::min(first.get(), last.get()));
}
