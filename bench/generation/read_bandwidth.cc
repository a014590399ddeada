// Prints the bytes per second at which two threads together read memory that no cache holds.
#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <future>
#include <memory>
#include <span>

namespace {

constexpr std::size_t total_bytes = std::size_t{1} << 30;
constexpr std::size_t huge_page = std::size_t{2} << 20;
constexpr std::size_t words_in_line = 8;

/// A core's prefetchers follow several streams at once, and which number is fastest depends on the machine.
std::uint64_t read_lines(std::span<const std::uint64_t> words, std::size_t streams) {
  // Streams a power of two apart would compete for the same cache sets.
  const std::size_t length = words.size() / streams - 73 * words_in_line;
  std::uint64_t sum = 0;
  for (std::size_t at = 0; at < length; at += words_in_line) {
    for (std::size_t stream = 0; stream < streams; ++stream) sum += words[stream * length + at];
  }
  return sum;
}

}  // namespace

int main() {
  const std::unique_ptr<void, void (*)(void*)> memory(std::aligned_alloc(huge_page, total_bytes), std::free);
  if (!memory) return 1;
  ::madvise(memory.get(), total_bytes, MADV_HUGEPAGE);
  const std::span words(static_cast<std::uint64_t*>(memory.get()), total_bytes / sizeof(std::uint64_t));
  std::ranges::fill(words, 1);

  double best = 0;
  for (int round = 0; round < 3; ++round) {
    for (const std::size_t streams : {1, 2, 4, 8, 16}) {
      const auto start = std::chrono::steady_clock::now();
      auto other = std::async(std::launch::async, read_lines, words.first(words.size() / 2), streams);
      std::uint64_t lines = read_lines(words.last(words.size() / 2), streams);
      lines += other.get();
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      best =
          std::max(best, static_cast<double>(lines * words_in_line * sizeof(std::uint64_t)) / taken.count());
    }
  }
  fmt::print("{:.0f}\n", best);
}
