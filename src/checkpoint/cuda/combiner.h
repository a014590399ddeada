#pragma once

#include <memory>

#include "checkpoint/combination.h"

namespace collectives::detail {

/// Combination::apply() on one GPU. It takes no device memory and never waits.
class GpuCombiner {
 public:
  virtual ~GpuCombiner() = default;

  virtual void apply(const Combination& combination, std::span<const ConstBuffer> in,
                     std::span<const Buffer> out, Stream stream) const = 0;
};

/// Throws `unavailable`, saying why, if that GPU cannot be used.
std::unique_ptr<GpuCombiner> make_gpu_combiner(int index);

}  // namespace collectives::detail
