// A plain product that plays cuBLAS, as its manual describes cublasGemmEx.
#include <cublas_v2.h>

#include <vector>

#include "compute/cuda/emulation/registry.h"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

struct cublasContext {
  int device = stand_in::current_device();
  cudaStream_t stream = nullptr;
  bool has_workspace = false;
};

namespace {

/// A column-major matrix on the device, as float32 with no gaps.
std::vector<float> read_columns(const void* address, cudaDataType type, std::size_t height, std::size_t width,
                                std::size_t leading, int device) {
  const std::size_t element = type == CUDA_R_32F ? 4 : 2;
  const void* const data =
      stand_in::device_bytes(address, ((width - 1) * leading + height) * element, device);
  std::vector<float> values(height * width);
  for (std::size_t column = 0; column < width; ++column) {
    for (std::size_t row = 0; row < height; ++row) {
      const std::size_t at = column * leading + row;
      values[column * height + row] = type == CUDA_R_32F ? static_cast<const float*>(data)[at]
                                      : type == CUDA_R_16F
                                          ? __half2float(static_cast<const __half*>(data)[at])
                                          : __bfloat162float(static_cast<const __nv_bfloat16*>(data)[at]);
    }
  }
  return values;
}

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}
const char* cublasGetStatusString(cublasStatus_t /*status*/) { return "the emulation refused the call"; }
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  handle->has_workspace = false;
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, std::size_t bytes) {
  stand_in::device_bytes(workspace, bytes, handle->device);
  handle->has_workspace = true;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation,
                            cublasOperation_t b_operation, int m, int n, int k, const void* alpha,
                            const void* a, cudaDataType a_type, int lda, const void* b, cudaDataType b_type,
                            int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  if (!handle->has_workspace) stand_in::broken_rule("cuBLAS has no workspace, so it would allocate one");
  if (handle->device != stand_in::current_device())
    stand_in::broken_rule("cuBLAS's device is not the current one");
  if (a_operation != CUBLAS_OP_T || b_operation != CUBLAS_OP_N || a_type != b_type || c_type != CUDA_R_32F ||
      compute != CUBLAS_COMPUTE_32F || *static_cast<const float*>(alpha) != 1 ||
      *static_cast<const float*>(beta) != 0) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  if (m < 1 || n < 1 || k < 1 || lda < k || ldb < k || ldc < m) return CUBLAS_STATUS_INVALID_VALUE;
  emulation::enqueue(handle->stream, [=](int device) {
    const std::vector<float> left = read_columns(a, a_type, k, m, lda, device);
    const std::vector<float> right = read_columns(b, b_type, k, n, ldb, device);
    const std::size_t extent = static_cast<std::size_t>(n - 1) * ldc + m;
    auto* const out = reinterpret_cast<float*>(stand_in::device_bytes(c, extent * sizeof(float), device));
    for (int column = 0; column < n; ++column) {
      for (int row = 0; row < m; ++row) {
        float sum = 0;
        for (int at = 0; at < k; ++at) sum += left[row * k + at] * right[column * k + at];
        out[column * ldc + row] = sum;
      }
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
