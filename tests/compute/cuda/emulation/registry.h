// What the parts of the emulation need of each other.
#pragma once

#include <functional>

#include "gpu/stand_in/device.h"

namespace emulation {

using Launched = std::function<void(int device, dim3 blocks, unsigned threads)>;
/// Copies a launch's arguments, and returns what runs it.
using Binder = std::function<Launched(void** arguments)>;
void add_kernel(const char* name, Binder binder);

/// Puts work on a stream of the current device, or in the graph that it is capturing.
void enqueue(cudaStream_t stream, std::function<void(int device)> work);

}  // namespace emulation
