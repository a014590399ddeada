// Takes the place of this folder in a build without CUDA's headers or its compiler.
#include "base/errors.h"
#include "compute/engine.h"

namespace collectives::detail {

std::shared_ptr<Engine> make_cuda_engine(int index) {
  throw_error(
      ErrorCode::unavailable,
      "cannot compute on cuda:{}: the library was built without CUDA's compiler, nvcc, or its headers",
      index);
}

}  // namespace collectives::detail
