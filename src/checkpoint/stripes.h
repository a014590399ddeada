// Applies the code to stripes whose shards lie on different ranks. Saving and restoring both come down to it.
#pragma once

#include <collectives/communicator.h>

#include <functional>
#include <vector>

#include "base/memory.h"

namespace collectives::detail {

struct RemoteShard {
  int position = 0;
  /// Of the group that does the work.
  int rank = 0;
  std::size_t size = 0;

  // The rest matters only on that rank.
  MutableBytes bytes{};
  /// Gets each chunk and its offset, in order: a source's before it is sent, a target's once it has come.
  std::function<void(MutableBytes, std::size_t)> visit{};
};

/// One rank, the worker, takes in the sources and sends out the targets. So a byte of a source travels once,
/// however many targets there are.
struct RemoteStripe {
  int worker = 0;
  std::size_t chunk_bytes = 0;
  /// As many as the code has data shards.
  std::vector<RemoteShard> sources{};
  std::vector<RemoteShard> targets{};
};

/// The chunk that keeps a worker's scratch memory constant, if it may have that many shards to handle.
std::size_t chunk_bytes_for(int shards);

/// Ranks that have a stripe in common must list it alike, and in the same order among the others.
void compute_targets(Communicator& group, const std::vector<RemoteStripe>& stripes);

}  // namespace collectives::detail
