#include "channels/shm/segment.h"

#include <unistd.h>

#include "base/errors.h"
#include "base/hash.h"
#include "base/pages.h"
#include "base/wire.h"

namespace collectives::detail {
namespace {

std::size_t slot_bytes_for(int ranks) {
  const std::size_t data = std::max(shm_inline_bytes(ranks), shm_chunk_bytes(ranks));
  return round_up(cache_line + data, 2 * cache_line) + (ranks == 2 ? shm_chunk_bytes(2) : 0);
}

}  // namespace

Segment::Segment(Roster roster, Watch& watch)
    : roster_(std::move(roster)),
      slot_bytes_(slot_bytes_for(roster_.size)),
      rank_bytes_(in_whole_pages(sizeof(Signals) + 2 * slot_bytes_)),
      ring_bytes_(in_whole_pages(ring_header_bytes + shm_ring_bytes(roster_.size))) {
  const auto ranks = static_cast<std::size_t>(roster_.size);
  const std::size_t bytes = ranks * rank_bytes_ + (ranks * ranks + ranks * (ranks - 1) / 2) * ring_bytes_;
  constexpr std::uint64_t topic = hash_text("shared memory");
  Team& team = watch.team();
  Fd file;
  if (roster_.rank == 0) {
    file = make_memory_file(bytes);
    second_level_cache_ = static_cast<std::size_t>(std::max(::sysconf(_SC_LEVEL2_CACHE_SIZE), 0L));
    for (const int other : roster_.team_ranks)
      team.send(other, topic, encode(second_level_cache_), file.get());
  } else {
    Message mail = team.receive(roster_.team_ranks[0], topic, watch);
    if (!mail.fd) throw_errno("receive shared memory", EMFILE);
    file = std::move(mail.fd);
    second_level_cache_ = WireReader(mail.body).get<std::size_t>();
  }
  mapping_ = Mapping(file, bytes);
  start_ = mapping_.data();
  // A rank that polls these pages would otherwise be the first to touch them.
  for (const std::uint64_t round : {0, 1}) {
    std::uint64_t zero = 0;
    std::atomic_ref(*reinterpret_cast<std::uint64_t*>(slot(roster_.rank, round)))
        .compare_exchange_strong(zero, 0);
  }
}

Segment::Segment(Roster roster, const Segment& other) noexcept
    : roster_(std::move(roster)),
      slot_bytes_(other.slot_bytes_),
      rank_bytes_(other.rank_bytes_),
      ring_bytes_(other.ring_bytes_),
      second_level_cache_(other.second_level_cache_),
      start_(other.start_) {}

std::byte* Segment::ring(int from, int to) const noexcept {
  const auto ranks = static_cast<std::size_t>(roster_.size);
  const std::size_t index = static_cast<std::size_t>(from) * ranks + static_cast<std::size_t>(to);
  return start_ + ranks * rank_bytes_ + index * ring_bytes_;
}

std::byte* Segment::reply_blocks(int one, int other) const noexcept {
  const auto high = static_cast<std::size_t>(std::max(one, other));
  const std::size_t index = high * (high - 1) / 2 + static_cast<std::size_t>(std::min(one, other));
  return ring(roster_.size, 0) + index * ring_bytes_;  // behind the last ring
}

}  // namespace collectives::detail
