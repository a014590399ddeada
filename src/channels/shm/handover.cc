#include "channels/shm/handover.h"

#include "base/clock.h"
#include "channels/shm/shared_copy.h"

namespace collectives::detail {
namespace {

/// Fetching a line took up to 60 ns within a die of an EPYC 7003, and 100 to 160 ns between dies.
constexpr std::chrono::nanoseconds slowest_near_fetch(75);
/// A measurement costs about 0.2 µs.
constexpr std::uint64_t writes_per_measurement = 8;
constexpr int most_votes = 3;

/// No later load starts before the clock has been read.
TimePoint fenced_now() noexcept {
  const TimePoint now = Clock::now();
#if defined(__x86_64__)
  _mm_lfence();
#endif
  return now;
}

}  // namespace

void Handover::write(std::byte* to, Bytes from) noexcept {
  if (from.size() < least_bytes_through_memory || !is_amd()) return copy_to_shared(to, from);
  if (++writes_ % writes_per_measurement == 0) measure_distance();
  if (!goes_through_memory()) return copy_to_shared(to, from);
  copy_past_cache(to, from, {});
  finish_copies_past_cache();
}

void Handover::give_back(Bytes read) noexcept {
  if (read.size() < least_bytes_through_memory) return give_back_lines(read);
  if (!goes_through_memory()) give_back_lines(read);
  reads_.store(reads_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

void Handover::measure_distance() noexcept {
  const TimePoint first = fenced_now();
  const TimePoint before = fenced_now();
  const std::uint64_t reads = reads_.load(std::memory_order_relaxed);
  const TimePoint after = fenced_now();
  if (std::exchange(reads_seen_, reads) == reads) return;  // the line had not moved
  const bool is_far = (after - before) - (before - first) > slowest_near_fetch;
  far_votes_ = std::clamp(far_votes_ + (is_far ? 1 : -1), 0, most_votes);
  if (far_votes_ == (goes_through_memory() ? 0 : most_votes)) send_through_memory(is_far);
}

}  // namespace collectives::detail
