#define BLOB_PORTABLE
#include "compute/cuda/emulation/language.h"
// The language comes first.
#include "devices/kernels.cu"

namespace blob::kernels {

COLLECTIVES_EMULATE(halve_g1);
COLLECTIVES_EMULATE(halve_g2);
COLLECTIVES_EMULATE(multiply_g1);
COLLECTIVES_EMULATE(multiply_g2);
COLLECTIVES_EMULATE(transform_points);
COLLECTIVES_EMULATE(transform_symbols);

}  // namespace blob::kernels
