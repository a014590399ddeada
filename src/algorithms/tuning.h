// The sizes at which collectives over the network change algorithm or start a new chunk. Those that name no
// measurement are chosen to bound memory or by counting rounds and bytes, and are not tuned. List a new one
// in testing/conformance/boundaries.h.
#pragma once

#include <algorithm>
#include <cstddef>

#include "channels/tuning.h"

namespace collectives::detail {

/// Up to this many ranks all talk to each other. It fixes the order of additions, which the docs promise.
/// With 4, a rank among 2^k + 1 would send 2.098 times a large allreduce's message; with 5 none sends more
/// than 2.06 times.
inline constexpr int most_direct_ranks = 5;

/// The most that one message carries beside a signature.
inline constexpr std::size_t most_inline_bytes = 256 * kib;

/// Inputs up to this size go with the signature, if every rank then receives all of them.
constexpr std::size_t network_inline_block_bytes(int ranks) {
  return most_inline_bytes / static_cast<std::size_t>(ranks);
}

/// The same for inputs that are reduced on the way, or that only one rank has.
constexpr std::size_t network_inline_bytes(int ranks) {
  return std::max(network_inline_block_bytes(ranks), 8 * kib);
}

/// What more than a clique of ranks reduce together in one pass.
inline constexpr std::size_t reduce_chunk_bytes = 4 * mib;

/// The QuantizedBlocks of one pass.
inline constexpr std::size_t quantized_chunk_bytes = 1 * mib;

/// What a rank passes on at a time along a ring, or reduces at a time in a clique. Between two hosts on one
/// EPYC, 128 KiB and 2 MiB both made a large allreduce at least 1.2 times slower.
inline constexpr std::size_t segment_bytes = 256 * kib;

constexpr std::size_t clique_chunk_bytes(int ranks) {
  return segment_bytes * static_cast<std::size_t>(ranks);
}

/// A broadcast of this size goes along a ring. Filling the ring then takes at most half as long as sending
/// the message, whereas the tree sends it twice.
constexpr std::size_t ring_broadcast_bytes(int ranks) {
  return 2 * segment_bytes * static_cast<std::size_t>(ranks);
}

/// What a host reduces before its partial result crosses the network. For two hosts on one EPYC, 1 MiB was
/// about 1.2 times as fast as 512 KiB or 2 MiB. More hosts cut a chunk into more messages, so theirs is
/// larger.
constexpr std::size_t two_level_chunk_bytes(int hosts) { return hosts <= 2 ? 1 * mib : 2 * mib; }

/// An all_gather between a few hosts bypasses their leaders if no rank then receives more blocks than this.
inline constexpr std::size_t most_direct_blocks = 8;
/// In a gather or scatter among this many ranks or fewer, the root bypasses the hosts' leaders.
inline constexpr int most_direct_gather_ranks = 16;

/// The part of each rank's block that one chunk holds.
constexpr std::size_t piece_bytes(std::size_t chunk_bytes, int ranks) {
  return std::max(round_down(chunk_bytes / static_cast<std::size_t>(ranks), cache_line), cache_line);
}

}  // namespace collectives::detail
