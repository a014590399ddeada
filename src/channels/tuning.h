// The sizes at which shared memory and the channels change method or start a new chunk. Those that name no
// measurement are chosen to bound memory, and are not tuned.
#pragma once

#include <algorithm>
#include <cstddef>

#include "base/sizes.h"

namespace collectives::detail {

/// Inputs up to this size go with the signature through shared memory, and every rank reads them all.
constexpr std::size_t shm_inline_bytes(int ranks) {
  return ranks <= 2 ? 32 * kib : std::max(64 * kib / static_cast<std::size_t>(ranks), 256UL);
}

/// What a rank writes to shared memory in one round of a larger message. For two ranks on an EPYC,
/// 64 KiB for each reader was as fast as 256 KiB, while 16 KiB and 1 MiB were up to 1.5 and 2 times slower.
constexpr std::size_t shm_chunk_bytes(int ranks) {
  const auto count = static_cast<std::size_t>(ranks);
  return std::max(std::min(count * 64 * kib, 1 * mib), count * cache_line);
}

/// The part of such a chunk that is meant for one reader.
constexpr std::size_t shm_share_bytes(int ranks) {
  return round_down(shm_chunk_bytes(ranks) / static_cast<std::size_t>(ranks), cache_line);
}

/// Two ranks cut a message no finer than this, since each piece costs a trip between their cores.
inline constexpr std::size_t least_piece_bytes = 16 * kib;

/// What two ranks that swap equally long messages pass at a time. With 512 KiB of second-level cache, 32 KiB
/// was best, and 128 KiB up to 1.3 times slower.
constexpr std::size_t shm_swap_bytes(std::size_t message, std::size_t second_level_cache) {
  const std::size_t most = std::clamp(second_level_cache / 16, 32 * kib, shm_chunk_bytes(2));
  return round_down(std::clamp(message / 4, least_piece_bytes, most), 4 * kib);
}

/// The same for a message that goes one way, whose reader waits for the first piece.
constexpr std::size_t shm_handover_bytes(std::size_t message) {
  return round_down(std::clamp(message / 8, least_piece_bytes, 64 * kib), 4 * kib);
}

/// A Handover of less than this stays in the caches. Through memory, 2 KiB took 1.5 times as long.
inline constexpr std::size_t least_bytes_through_memory = 4 * kib;

/// In one step of a round on shared memory, a rank hears from this many, itself included.
inline constexpr int shm_round_radix = 8;

/// For less than this, give_back_lines() gained nothing.
inline constexpr std::size_t least_given_back_bytes = 256;

/// A rank that reads and writes this many of the caller's bytes writes them past the cache, unless it
/// works in place. For two ranks on an EPYC with 32 MiB of cache, that made an allreduce of 32 MiB 1.2 times
/// as fast, and one of 8 MiB as much slower.
constexpr std::size_t past_cache_bytes(int ranks) { return ranks <= 2 ? 32 * mib : 16 * mib; }

/// The ring that carries one rank's point-to-point messages to another.
constexpr std::size_t shm_ring_bytes(int ranks) {
  return round_down(std::clamp(4 * mib / static_cast<std::size_t>(ranks), 1 * kib, 256 * kib), 256);
}

/// One message on Gloo.
inline constexpr std::size_t network_chunk_bytes = 1 * mib;

/// A point-to-point message up to this size is sent before its receive is posted.
inline constexpr std::size_t eager_bytes = 64 * kib;

}  // namespace collectives::detail
