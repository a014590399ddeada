// What a rank's part of a model takes of its memory, and how much there is.
#pragma once

#include <collectives/group.h>
#include <collectives/plan.h>

#include <cstddef>

#include "models/batch.h"
#include "models/tensor_share.h"

namespace collectives::detail {

/// The bytes of one rank's matrices, and of its keys and values within `limits`.
struct MemoryUse {
  const LlamaFiles& model;
  TensorShare share;
  BatchLimits limits{};

  std::size_t of_decoder(std::size_t layer) const;
  /// The embedding stays on disk.
  std::size_t of_stage(const pipeline::Plan& plan, std::size_t stage) const;
};

IndexRange decoders_of_stage(const pipeline::Plan& plan, std::size_t stage);

/// The host's available memory, or a GPU's whole memory. Ranks that compute on the same memory get equal
/// parts of it. A collective.
std::size_t room_on(GroupCoordinator& group, Device device);

struct RankRoom {
  std::size_t bytes = 0;
  /// A GPU reserves keys and values in full. A CPU's take memory only as they are written.
  bool reserves_cache = false;
};

/// What each rank, holding no layer, has for its layers. A collective.
std::vector<RankRoom> gather_rooms(GroupCoordinator& group, Device device);

/// The most that this program has had resident so far, or 0 if the kernel does not say.
std::size_t peak_resident_bytes();

}  // namespace collectives::detail
