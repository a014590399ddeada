#include "channels/shm/rounds.h"

namespace collectives::detail {
namespace {

/// Fetches the cache lines of `bytes` bytes from `start`, but for the first.
void prefetch(const std::byte* start, std::size_t bytes) {
  for (std::size_t at = cache_line - reinterpret_cast<std::uintptr_t>(start) % cache_line; at < bytes;
       at += cache_line) {
    __builtin_prefetch(start + at);
  }
}

}  // namespace

Rounds::Rounds(const Segment& segment, Team& team)
    : segment_(segment),
      rank_(segment.roster().rank),
      cores_(team.cores()),
      last_slept_on_(&doorbell_of(rank_)),
      subscription_(team.subscribe([this] { last_slept_on_.load()->ring(); })) {
  const int size = segment.roster().size;
  std::size_t step = 0;
  for (int stride = 1; stride < size; stride *= shm_round_radix, ++step) {
    for (int back = stride; back < std::min(size, stride * shm_round_radix); back += stride)
      sources_.push_back({(rank_ + size - back) % size, step});
  }
}

void Rounds::await(Watch& watch, std::size_t expected) {
  ++awaited_;
  if (!has_one_step()) doorbell_of(rank_).ring();
  std::size_t step = 0;
  for (const Source source : sources_) {
    if (std::exchange(step, source.step) != source.step) {
      flag_of({rank_, step}).store(awaited_, std::memory_order_release);
      doorbell_of(rank_).ring();
    }
    const std::atomic<std::uint64_t>& flag = flag_of(source);
    const std::byte* payload = last_slot(source.rank) + offsetof(Header, payload);
    // A payload that is asked for with its flag arrives with it, and not one trip between cores later. But
    // asking while its owner writes slows the owner, so only a few lines are asked for that early.
    const auto arrived = [&] {
      if (expected <= 256) prefetch(payload, expected);
      return flag.load(std::memory_order_acquire) >= awaited_;
    };
    for (Backoff backoff(cores_); !arrived();) {
      if (!backoff.pause()) sleep_until_arrival(source, watch);
    }
    prefetch(payload, std::min(expected, 2 * kib));
  }
  // Nobody can go on before the last rank has arrived, and that one gets here without sleeping.
  if (has_one_step()) doorbell_of(rank_).ring();
}

void Rounds::sleep_until_arrival(Source source, Watch& watch) {
  Doorbell& doorbell = doorbell_of(source.rank);
  last_slept_on_ = &doorbell;
  for (std::uint32_t ticket = doorbell.arm(); flag_of(source).load(std::memory_order_acquire) < awaited_;
       ticket = doorbell.arm()) {
    doorbell.sleep(ticket, watch.poll(segment_.roster().team_ranks[source.rank]));
  }
  watch.progressed();
}

}  // namespace collectives::detail
