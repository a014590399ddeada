// The fixture of the tests of what only the CUDA engine promises. engine_test.cc gives it its devices.
#pragma once

#include "compute/operands.h"
#include "compute/suite.h"

namespace collectives::compute::test {

/// Of rounding to float16.
inline constexpr double float16_error = 0x1p-11;

class CudaEngine : public ComputeSuite {
 protected:
  Floats download(const Tensor& tensor) {
    Floats values(tensor.data.count());
    device().copy(tensor.data, values);
    return values;
  }

  Random random_{30};
};

}  // namespace collectives::compute::test
