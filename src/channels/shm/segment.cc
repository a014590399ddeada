#include "channels/shm/segment.h"

#include <unistd.h>

#include "base/errors.h"
#include "base/hash.h"
#include "base/wire.h"
#include "channels/tuning.h"

namespace collectives::detail {
namespace {

std::size_t in_whole_pages(std::size_t bytes) {
  return round_up(bytes, static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)));
}

}  // namespace

Segment::Segment(Roster roster, Watch& watch)
    : roster_(std::move(roster)),
      slot_bytes_(
          round_up(std::max(shm_inline_bytes(roster_.size), shm_chunk_bytes(roster_.size)) + cache_line,
                   2 * cache_line)),
      rank_bytes_(in_whole_pages(sizeof(Signals) + 2 * slot_bytes_)),
      ring_bytes_(in_whole_pages(ring_header_bytes + 2 * shm_ring_bytes(roster_.size))) {
  const auto ranks = static_cast<std::size_t>(roster_.size);
  const std::size_t bytes = ranks * rank_bytes_ + ranks * ranks * ring_bytes_;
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
  for (const std::uint64_t round : {0, 1})
    std::atomic_ref(*reinterpret_cast<std::uint64_t*>(slot(roster_.rank, round))).fetch_or(0);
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

}  // namespace collectives::detail
