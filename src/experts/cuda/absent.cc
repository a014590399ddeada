// Takes the place of this folder in a build without CUDA's headers or its compiler.
#include "base/errors.h"
#include "experts/row_mover.h"

namespace collectives::detail {

std::unique_ptr<RowMover> make_gpu_row_mover(int index) {
  throw_invalid(
      "cannot exchange tokens on cuda:{}: the library was built without CUDA's compiler, nvcc, or "
      "its headers",
      index);
}

}  // namespace collectives::detail
