// Takes the place of gpu.cc in a build without CUDA's headers or its compiler.
#include "base/errors.h"
#include "devices/devices.h"

namespace blob {

Devices open_gpu(int index, Progress& /*progress*/) {
  collectives::detail::throw_error(collectives::ErrorCode::unavailable,
                                   "cannot use cuda:{}: the program was built without nvcc", index);
}

}  // namespace blob
