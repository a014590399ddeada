#include "compute/cuda/emulation/language.h"

// The language comes first.
#include "checkpoint/cuda/kernels.cu"

namespace collectives::detail::kernels {

/// Found in place of the emulation's own, which does not know of these pointers.
ShardBatch as_kernel_sees(ShardBatch batch, int device) {
  for (std::size_t at = 0; at < std::size(batch.shards); ++at) {
    if (batch.shards[at] == nullptr) continue;
    const std::size_t size = batch.sizes[at / static_cast<std::size_t>(batch.inputs + batch.outputs)];
    batch.shards[at] =
        reinterpret_cast<std::uint8_t*>(stand_in::device_bytes(batch.shards[at], size, device));
  }
  return batch;
}

COLLECTIVES_EMULATE(combine_shards);

}  // namespace collectives::detail::kernels
