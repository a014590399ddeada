#include "channels/shm/segment.h"

#include "base/errors.h"
#include "base/hash.h"
#include "channels/tuning.h"

namespace collectives::detail {
namespace {

/// Some CPUs fetch cache lines in pairs, so what different ranks write is kept this far apart.
constexpr std::size_t spacing = 2 * cache_line;

}  // namespace

Segment::Segment(Roster roster, Watch& watch)
    : roster_(std::move(roster)),
      slot_bytes_(round_up(
          std::max(shm_inline_bytes(roster_.size), shm_chunk_bytes(roster_.size)) + cache_line, spacing)),
      ring_bytes_(ring_header_bytes + shm_ring_bytes(roster_.size)) {
  const auto ranks = static_cast<std::size_t>(roster_.size);
  const std::size_t doorbell_bytes = (1 + ranks) * spacing;
  const std::size_t bytes = doorbell_bytes + 2 * ranks * slot_bytes_ + ranks * ranks * ring_bytes_;
  constexpr std::uint64_t topic = hash_text("shared memory");
  Team& team = watch.team();
  Fd file;
  if (roster_.rank == 0) {
    file = make_memory_file(bytes);
    for (const int other : roster_.team_ranks) team.send(other, topic, {}, file.get());
  } else {
    file = team.receive(roster_.team_ranks[0], topic, watch).fd;
    if (!file) throw_errno("receive shared memory", EMFILE);
  }
  mapping_ = Mapping(file, bytes);
  doorbells_ = mapping_.data();
  slots_ = doorbells_ + doorbell_bytes;
  rings_ = slots_ + 2 * ranks * slot_bytes_;
}

Segment::Segment(Roster roster, const Segment& other) noexcept
    : roster_(std::move(roster)),
      slot_bytes_(other.slot_bytes_),
      ring_bytes_(other.ring_bytes_),
      doorbells_(other.doorbells_),
      slots_(other.slots_),
      rings_(other.rings_) {}

Doorbell& Segment::doorbell(int rank) const noexcept {
  return *reinterpret_cast<Doorbell*>(doorbells_ + (1 + static_cast<std::size_t>(rank)) * spacing);
}

std::byte* Segment::ring(int from, int to) const noexcept {
  const auto ranks = static_cast<std::size_t>(roster_.size);
  return rings_ + (static_cast<std::size_t>(from) * ranks + static_cast<std::size_t>(to)) * ring_bytes_;
}

}  // namespace collectives::detail
