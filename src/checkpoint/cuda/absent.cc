// Takes the place of this folder in a build without CUDA's headers or its compiler.
#include "base/errors.h"
#include "checkpoint/cuda/combiner.h"

namespace collectives::detail {

std::unique_ptr<GpuCombiner> make_gpu_combiner(int index) {
  throw_error(ErrorCode::unavailable,
              "cannot encode on cuda:{}: the library was built without CUDA's compiler, nvcc, or its headers",
              index);
}

}  // namespace collectives::detail
