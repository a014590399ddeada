// Takes the place of runtime.cc in a build without CUDA's headers.
#include "cuda/runtime.h"

namespace collectives::detail {

const CudaInstallation& load_cuda() {
  constexpr const char* problem = "the library was built without CUDA";
  static const CudaInstallation none{
      .driver = {.problem = problem}, .runtime = {.problem = problem}, .problem = problem};
  return none;
}

}  // namespace collectives::detail
