#pragma once

#include <vector>

#include "algorithms/tuning.h"

namespace collectives::detail {

/// Every size in algorithms/tuning.h and channels/tuning.h, for a whole buffer or for one rank's block.
inline std::vector<std::size_t> size_boundaries(int ranks) {
  std::vector<std::size_t> sizes = {shm_inline_bytes(ranks),
                                    shm_chunk_bytes(ranks),
                                    shm_share_bytes(ranks),
                                    least_piece_bytes,
                                    shm_ring_bytes(ranks) / 4,
                                    shm_ring_bytes(ranks),
                                    least_given_back_bytes,
                                    least_bytes_through_memory,
                                    eager_bytes,
                                    network_inline_block_bytes(ranks),
                                    network_inline_bytes(ranks),
                                    piece_bytes(reduce_chunk_bytes, ranks),
                                    segment_bytes,
                                    two_level_chunk_bytes(2),
                                    two_level_chunk_bytes(ranks)};
  sizes.push_back(ranks > most_direct_ranks ? ring_broadcast_bytes(ranks) : clique_chunk_bytes(ranks));
  std::ranges::sort(sizes);
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  return sizes;
}

}  // namespace collectives::detail
