// Where the GPU tests run: on the stand-in libraries, or on whatever GPUs the machine has.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <string>

#include "cuda/runtime.h"

namespace collectives::test {

enum class Rig { stand_in, hardware };

/// Why this machine cannot run the tests, or "".
std::string obstacle_on(Rig rig, bool needs_nccl);

/// Gives each rank a device. With too few GPUs, NCCL is told to let the ranks share.
std::map<std::string, std::string> gpu_environment(Rig rig, int rank, int ranks, const std::string& backend);

const detail::Cuda& cuda();

/// What the tests call and the library does not.
struct TestCalls {
  detail::SharedLibrary library = detail::load_cuda().runtime;
  // NOLINTBEGIN(readability-identifier-naming)
  COLLECTIVES_IMPORT(cudaGraphDestroy);
  COLLECTIVES_IMPORT(cudaGraphExecDestroy);
  COLLECTIVES_IMPORT(cudaGraphInstantiate);
  COLLECTIVES_IMPORT(cudaGraphLaunch);
  COLLECTIVES_IMPORT(cudaLaunchHostFunc);
  COLLECTIVES_IMPORT(cudaStreamBeginCapture);
  COLLECTIVES_IMPORT(cudaStreamEndCapture);
  // NOLINTEND(readability-identifier-naming)
};

}  // namespace collectives::test
