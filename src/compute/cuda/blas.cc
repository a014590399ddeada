#include "compute/cuda/blas.h"

#include <cublas_v2.h>

#include "base/errors.h"

namespace collectives::detail {
namespace {

/// What cuBLAS's manual advises for Hopper. Without a workspace of ours it would allocate inside a graph.
constexpr std::size_t blas_workspace_bytes = std::size_t{32} << 20;

cudaDataType blas_type(kernels::Format format) {
  if (format == kernels::Format::float32) return CUDA_R_32F;
  return format == kernels::Format::float16 ? CUDA_R_16F : CUDA_R_16BF;
}

}  // namespace

struct Blas::Calls {
  /// In C++ the name has a second, inline overload, so its type is spelled out.
  using Gemm = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void*, const void*, cudaDataType, int, const void*, cudaDataType, int,
                              const void*, void*, cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t);

  void check(cublasStatus_t status, const char* action) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    throw_error(ErrorCode::system, "cuBLAS cannot {}: {}", action, cublasGetStatusString(status));
  }

  SharedLibrary library = open_toolkit_library(fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR));
  Gemm* gemm = reinterpret_cast<Gemm*>(library.symbol("cublasGemmEx"));
  // NOLINTBEGIN(readability-identifier-naming)
  COLLECTIVES_IMPORT(cublasCreate);
  COLLECTIVES_IMPORT(cublasDestroy);
  COLLECTIVES_IMPORT(cublasGetStatusString);
  COLLECTIVES_IMPORT(cublasSetStream);
  COLLECTIVES_IMPORT(cublasSetWorkspace);
  // NOLINTEND(readability-identifier-naming)
};

Blas::Blas(GpuQueue& queue) : calls_(std::make_unique<Calls>()) {
  if (!calls_->library.problem.empty()) {
    throw_error(ErrorCode::unavailable, "cannot use cuda:{} without cuBLAS: {}", queue.gpu().index(),
                calls_->library.problem);
  }
  workspace_ = queue.reserve(blas_workspace_bytes);
  cublasHandle_t handle = nullptr;
  calls_->check(calls_->cublasCreate(&handle), "start");
  handle_ = queue.gpu().own(std::shared_ptr<void>(handle, calls_->cublasDestroy));
}

Blas::~Blas() = default;

void Blas::multiply(const GpuQueue::Turn& turn, const kernels::Table& in, const kernels::Table& weights,
                    kernels::Output out, int rows, int inputs, int outputs) {
  auto* const handle = static_cast<cublasHandle_t>(handle_.get());
  if (stream_ != turn.stream()) {
    // Setting the stream forgets the workspace.
    calls_->check(calls_->cublasSetStream(handle, cuda_stream(turn.stream())), "use the stream");
    calls_->check(calls_->cublasSetWorkspace(handle, workspace_.get(), blas_workspace_bytes),
                  "use its workspace");
    stream_ = turn.stream();
  }
  // cuBLAS is column-major, so it sees every matrix transposed. CUBLAS_COMPUTE_32F does not round to TF32.
  const float one = 1;
  const float zero = 0;
  calls_->check(calls_->gemm(handle, CUBLAS_OP_T, CUBLAS_OP_N, outputs, rows, inputs, &one, weights.data,
                             blas_type(weights.format), static_cast<int>(weights.stride), in.data,
                             blas_type(in.format), static_cast<int>(in.stride), &zero, out.data, CUDA_R_32F,
                             static_cast<int>(out.stride), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
                "multiply");
}

}  // namespace collectives::detail
