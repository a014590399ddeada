#pragma once

#include "backends/backend.h"
#include "cuda/loader.h"

namespace collectives::detail {

/// The first call loads NCCL, which happens once to a process.
const SharedLibrary& load_nccl();

/// Every member calls it, once they have agreed that NCCL can run. It returns when the communicator is ready.
std::unique_ptr<Backend> make_nccl_backend(Device device, Watch& watch);

}  // namespace collectives::detail
