// Takes the place of this folder in a build without CUDA's headers or its compiler.
#include "compute/engine.h"
#include "core/errors.h"

namespace collectives::detail {

std::shared_ptr<Engine> make_cuda_engine(int index) {
  throw_error(
      ErrorCode::unavailable,
      "cannot compute on cuda:{}: the library was built without CUDA's compiler, nvcc, or its headers",
      index);
}

}  // namespace collectives::detail
