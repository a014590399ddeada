#include "pipeline/arrivals.h"

#include <atomic>
#include <utility>

#include "base/wait.h"

namespace collectives::detail {
namespace {

using ArrivalCounts = std::array<std::atomic<std::uint64_t>, 3>;

/// Waking from a transfer's sleep took about 125 µs in a virtual machine, under 1% of a longer wait.
constexpr Milliseconds longest_watch(20);
/// A round of Backoff that takes this long has let another process have the core.
constexpr Milliseconds contended_round(1);

std::uint64_t count_in(const void* counts, Arrivals::Channel channel) {
  return (*static_cast<const ArrivalCounts*>(counts))[static_cast<std::size_t>(channel)].load(
      std::memory_order_relaxed);
}

}  // namespace

void Arrivals::connect(GroupCoordinator& group) {
  if (group.size() == 1) return;
  const std::array peers = {group.prev_rank(), group.next_rank()};
  own_ = group.share_with(peers, sizeof(ArrivalCounts));
  group_ = group.cpu_group();
  if (group.is_oversubscribed()) return;
  neighbours_ = {own_.of_peer(peers[0]).data(), own_.of_peer(peers[1]).data()};
}

void Arrivals::arrive(Channel channel) noexcept {
  auto& counts = *static_cast<ArrivalCounts*>(own_.data());
  counts[static_cast<std::size_t>(channel)].fetch_add(1, std::memory_order_relaxed);
}

void Arrivals::await(Channel channel) const {
  const std::byte* theirs = neighbours_[channel == Channel::next ? 1 : 0];
  if (theirs == nullptr) return;
  const Channel mirror = channel == Channel::results ? channel
                         : channel == Channel::next  ? Channel::previous
                                                     : Channel::next;
  const std::uint64_t wanted = count_in(own_.data(), channel);
  const TimePoint start = Clock::now();
  for (TimePoint round = start; round - start < longest_watch && !group_->failure();) {
    for (Backoff backoff(Cores::own); backoff.pause();) {
      if (count_in(theirs, mirror) >= wanted) return;
    }
    const TimePoint now = Clock::now();
    if (now - std::exchange(round, now) > contended_round) return;
  }
}

}  // namespace collectives::detail
