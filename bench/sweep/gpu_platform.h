#pragma once

#include <collectives/group.h>

#include "sweep/platform.h"

namespace collectives::bench {

/// CUDA buffers on the device group of `world`, timed with CUDA events. `with_bare` also makes the
/// communicators for bare NCCL calls. Every rank calls it.
std::unique_ptr<Platform> make_gpu_platform(GroupCoordinator& world, bool with_bare);

}  // namespace collectives::bench
