#pragma once

#include <atomic>
#include <cstdint>

#include "base/memory.h"
#include "base/sizes.h"

namespace collectives::detail {

/// Moves bytes one way between two cores, through buffers that the writer uses again. All zero bytes are a
/// valid one, so it can lie in fresh shared memory. It orders nothing: the callers' flags do.
///
/// An EPYC's cores share a cache only within a die. Between dies, bytes that go through memory arrive twice
/// as fast as bytes that go from cache to cache. A virtual machine does not tell which cores share a die, and
/// moves them, so the writer measures that as it goes. Other makes have not been measured, and get a plain
/// copy.
class Handover {
 public:
  void write(std::byte* to, Bytes from) noexcept;
  /// The reader is done with `read`, and may spoil it. That must be whole cache lines, but for the last.
  void give_back(Bytes read) noexcept;
  bool goes_through_memory() const noexcept { return through_memory_.load(std::memory_order_relaxed); }
  /// The writer's measurements call it, and may soon undo it.
  void send_through_memory(bool yes) noexcept { through_memory_.store(yes, std::memory_order_relaxed); }

 private:
  void measure_distance() noexcept;

  // The reader's. Fetching this line is what the writer times.
  alignas(2 * cache_line) std::atomic<std::uint64_t> reads_;
  // The writer's, which it seldom changes.
  alignas(2 * cache_line) std::atomic<bool> through_memory_;
  // The writer's alone.
  alignas(2 * cache_line) std::uint64_t writes_;
  std::uint64_t reads_seen_;
  int far_votes_;
};

}  // namespace collectives::detail
