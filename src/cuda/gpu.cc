#include "cuda/gpu.h"

#include "base/errors.h"

namespace collectives::detail {

// A context cannot be pushed once the process is exiting, and then the calls in the scope fail too.
Gpu::Scope::Scope(const Gpu& gpu) noexcept : gpu_(gpu), pushed_(gpu.cuda().push_device(gpu.index_)) {
  gpu_.calls_.cudaThreadExchangeStreamCaptureMode(&mode_);
}

Gpu::Scope::~Scope() {
  gpu_.calls_.cudaThreadExchangeStreamCaptureMode(&mode_);
  if (pushed_) gpu_.cuda().pop_device();
}

Gpu::Gpu(int index) : index_(index) {
  const auto refuse_if = [index](const std::string& problem) {
    if (!problem.empty()) throw_error(ErrorCode::unavailable, "cannot use cuda:{}: {}", index, problem);
  };
  refuse_if(load_cuda().problem);
  const int count = load_cuda().device_count;
  if (index < 0 || index >= count) refuse_if(fmt::format("the visible GPUs are numbered 0 to {}", count - 1));
  refuse_if(calls_.library.problem);
  try {
    name_ = cuda().properties(index).name;
  } catch (const Error& error) {
    refuse_if(error.what());
  }
  if (!cuda().push_device(index)) refuse_if("CUDA made no context on it");
  cuda().pop_device();
}

void Gpu::check(cudaError_t result, const char* action) const {
  if (result == cudaSuccess) return;
  calls_.cudaGetLastError();  // or the application would find it
  throw_error(ErrorCode::system, "CUDA cannot {}: {}", action, calls_.cudaGetErrorString(result));
}

KernelLibrary::KernelLibrary(std::shared_ptr<const Gpu> gpu, const unsigned char* image)
    : gpu_(std::move(gpu)) {
  cudaLibrary_t library = nullptr;
  gpu_->check(gpu_->calls().cudaLibraryLoadData(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0),
              "load the kernels");
  library_ = gpu_->own(decltype(library_)(library, gpu_->calls().cudaLibraryUnload));
}

cudaKernel_t KernelLibrary::find(const char* name) const {
  constexpr const char* action = "load the kernels, which need compute capability 8.0 or later";
  cudaKernel_t kernel = nullptr;
  gpu_->check(gpu_->calls().cudaLibraryGetKernel(&kernel, library_.get(), name), action);
  cudaFuncAttributes attributes{};
  gpu_->check(gpu_->calls().cudaFuncGetAttributes(&attributes, kernel), action);
  return kernel;
}

}  // namespace collectives::detail
