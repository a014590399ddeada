// The sizes at which the CPU backends change algorithm or start a new chunk. Those that name no
// measurement are chosen to bound memory, and are not tuned.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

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

/// For less than this, give_back_lines() gained nothing.
inline constexpr std::size_t least_given_back_bytes = 256;

/// An output of this size or more is written past the cache, unless it is also an input that this rank
/// stages. On an EPYC with 32 MiB of cache that made an allreduce of 8 to 32 MiB 1.3 times as fast.
inline constexpr std::size_t past_cache_bytes = 8 * mib;

/// The ring that carries one rank's point-to-point messages to another.
constexpr std::size_t shm_ring_bytes(int ranks) {
  return round_down(std::clamp(4 * mib / static_cast<std::size_t>(ranks), 1 * kib, 256 * kib), 256);
}

/// Inputs up to this size go with the signature over the network, and every rank receives them all.
constexpr std::size_t network_inline_bytes(int ranks) {
  return std::max(256 * kib / static_cast<std::size_t>(ranks), 256UL);
}

/// One message on Gloo.
inline constexpr std::size_t network_chunk_bytes = 1 * mib;

/// What a rank receives from each peer in one step of a reduction over the network. For two ranks on
/// loopback, 2 MiB was 5 to 15% faster than 512 KiB, for messages of 2 MiB and more.
constexpr std::size_t network_share_bytes(int ranks) {
  return round_down(std::clamp(4 * mib / static_cast<std::size_t>(ranks), 4 * kib, 2 * mib), cache_line);
}

/// A point-to-point message up to this size is sent before its receive is posted.
inline constexpr std::size_t eager_bytes = 64 * kib;

/// What a host reduces before its partial result crosses the network. For two hosts on one EPYC, 1 MiB was
/// about 1.2 times as fast as 512 KiB or 2 MiB. More hosts cut a chunk into more messages, so theirs is
/// larger.
constexpr std::size_t two_level_chunk_bytes(int hosts) { return hosts <= 2 ? 1 * mib : 2 * mib; }

/// Every boundary above, for a whole buffer or for one rank's block, so that tests can straddle them.
inline std::vector<std::size_t> size_boundaries(int ranks) {
  std::vector<std::size_t> sizes = {
      shm_inline_bytes(ranks),   shm_chunk_bytes(ranks),       shm_share_bytes(ranks),
      shm_ring_bytes(ranks) / 4, shm_ring_bytes(ranks),        network_inline_bytes(ranks),
      network_chunk_bytes,       network_share_bytes(ranks),   eager_bytes,
      two_level_chunk_bytes(2),  two_level_chunk_bytes(ranks), least_given_back_bytes};
  std::ranges::sort(sizes);
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  return sizes;
}

}  // namespace collectives::detail
