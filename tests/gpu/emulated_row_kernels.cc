#include "compute/cuda/emulation/language.h"

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's. A product of floats is exact as a double.
inline float __fmul_rn(float one, float other) { return static_cast<float>(double{one} * other); }
inline float __fadd_rn(float one, float other) { return one + other; }
// NOLINTEND(readability-identifier-naming)

// The language comes first.
#include "experts/cuda/kernels.cu"

namespace collectives::detail::kernels {

COLLECTIVES_EMULATE(copy_rows);
COLLECTIVES_EMULATE(sum_rows);

}  // namespace collectives::detail::kernels
