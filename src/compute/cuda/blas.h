// cuBLAS, loaded at run time.
#pragma once

#include <memory>

#include "compute/cuda/kernels.h"
#include "compute/cuda/queue.h"

namespace collectives::detail {

class Blas {
 public:
  /// Needs a Gpu::Scope. Throws `unavailable` if cuBLAS cannot be loaded.
  explicit Blas(GpuQueue& queue);
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  /// out = in x transpose(weights), for two tables of one format, accumulated in float32.
  void multiply(const GpuQueue::Turn& turn, const kernels::Table& in, const kernels::Table& weights,
                kernels::Output out, int rows, int inputs, int outputs);

 private:
  struct Calls;

  std::unique_ptr<Calls> calls_;
  std::shared_ptr<std::byte> workspace_;
  std::shared_ptr<void> handle_;
  Stream stream_;
};

}  // namespace collectives::detail
