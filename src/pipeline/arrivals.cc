#include "pipeline/arrivals.h"

#include <atomic>

#include "base/hash.h"
#include "base/wait.h"
#include "groups/group.h"

namespace collectives::detail {
namespace {

using ArrivalCounts = std::array<std::atomic<std::uint64_t>, 3>;

/// Waking from a transfer's sleep took about 125 µs in a virtual machine, under 1% of a longer wait.
constexpr Milliseconds longest_watch(20);
/// A round of Backoff that takes this long has let another process have the core.
constexpr Milliseconds contended_round(1);

std::atomic<std::uint64_t>& count_in(const Mapping& page, Arrivals::Channel channel) {
  return (*reinterpret_cast<ArrivalCounts*>(page.data()))[static_cast<std::size_t>(channel)];
}

}  // namespace

void Arrivals::connect(const GroupCoordinator& group) {
  if (group.size() == 1) return;
  Group& cpu = Access::cpu_group_of(group);
  Team& team = cpu.team();
  const std::array peers = {group.prev_rank(), group.next_rank()};
  const auto is_near = [&](int peer) { return team.plane()->is_local(team.world_ranks()[peer]); };
  const Fd file = make_memory_file(sizeof(ArrivalCounts));
  own_ = Mapping(file, sizeof(ArrivalCounts));
  team_ = &team;
  cpu.perform(forming, cpu.settings().timeout, [&](Watch& watch) {
    constexpr std::uint64_t topic = hash_text("pipeline arrivals");
    for (const int peer : peers) {
      if (is_near(peer)) team.send(peer, topic, {}, file.get());
    }
    for (std::size_t side = 0; side < peers.size(); ++side) {
      if (!is_near(peers[side])) continue;
      const Fd theirs = team.receive(peers[side], topic, watch).fd;
      if (theirs) neighbours_[side] = Mapping(theirs, sizeof(ArrivalCounts), Mapping::Use::read_only);
    }
  });
}

void Arrivals::arrive(Channel channel) noexcept {
  count_in(own_, channel).fetch_add(1, std::memory_order_relaxed);
}

void Arrivals::await(Channel channel) const noexcept {
  const Mapping& page = neighbours_[channel == Channel::next ? 1 : 0];
  if (page.data() == nullptr || team_->crowded()) return;
  const Channel mirror = channel == Channel::results ? channel
                         : channel == Channel::next  ? Channel::previous
                                                     : Channel::next;
  const std::uint64_t wanted = count_in(own_, channel).load(std::memory_order_relaxed);
  const TimePoint start = Clock::now();
  for (TimePoint round = start; round - start < longest_watch && !team_->failed();) {
    for (Backoff backoff(false); backoff.pause();) {
      if (count_in(page, mirror).load(std::memory_order_relaxed) >= wanted) return;
    }
    const TimePoint now = Clock::now();
    if (now - std::exchange(round, now) > contended_round) return;
  }
}

}  // namespace collectives::detail
