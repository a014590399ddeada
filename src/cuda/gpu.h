// One GPU, for code that runs its own kernels on it. cmake/Kernels.cmake compiles and embeds them.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <type_traits>

#include "cuda/runtime.h"

namespace collectives::detail {

/// The calls that Cuda lacks.
struct RuntimeCalls {
  SharedLibrary library = load_cuda().runtime;
  // NOLINTBEGIN(readability-identifier-naming)
  COLLECTIVES_IMPORT(cudaEventSynchronize);
  COLLECTIVES_IMPORT(cudaFreeAsync);
  COLLECTIVES_IMPORT(cudaFuncGetAttributes);
  COLLECTIVES_IMPORT(cudaGetErrorString);
  COLLECTIVES_IMPORT(cudaGetLastError);
  COLLECTIVES_IMPORT(cudaGraphDestroy);
  COLLECTIVES_IMPORT(cudaGraphExecDestroy);
  COLLECTIVES_IMPORT(cudaGraphInstantiate);
  COLLECTIVES_IMPORT(cudaGraphLaunch);
  COLLECTIVES_IMPORT(cudaLaunchKernel);
  COLLECTIVES_IMPORT(cudaLibraryGetKernel);
  COLLECTIVES_IMPORT(cudaLibraryLoadData);
  COLLECTIVES_IMPORT(cudaLibraryUnload);
  COLLECTIVES_IMPORT(cudaMallocAsync);
  COLLECTIVES_IMPORT(cudaMemsetAsync);
  COLLECTIVES_IMPORT(cudaStreamBeginCapture);
  COLLECTIVES_IMPORT(cudaStreamEndCapture);
  COLLECTIVES_IMPORT(cudaThreadExchangeStreamCaptureMode);
  // NOLINTEND(readability-identifier-naming)
};

inline cudaStream_t cuda_stream(Stream stream) { return static_cast<cudaStream_t>(stream.handle()); }

/// Every use of cuda(), calls() or a Kernel needs a Scope.
class Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  /// Makes the GPU current, and keeps the thread's calls from ruining a capture elsewhere.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Gpu& gpu_;
    bool pushed_ = false;
    cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  };

  /// Throws `unavailable`, saying why, if that GPU cannot be used. Make it with std::make_shared.
  explicit Gpu(int index);

  int index() const noexcept { return index_; }
  const std::string& name() const noexcept { return name_; }
  const Cuda& cuda() const noexcept { return *load_cuda().cuda; }
  const RuntimeCalls& calls() const noexcept { return calls_; }
  /// Throws ErrorCode::system: "CUDA cannot <action>: <why>".
  void check(cudaError_t result, const char* action) const;

  /// The same resource, which any thread may drop: it is destroyed inside a Scope.
  template <class T>
  std::shared_ptr<T> own(std::shared_ptr<T> resource) const {
    T* const address = resource.get();
    return {address, [gpu = shared_from_this(), resource = std::move(resource)](T*) mutable {
              const Scope scope(*gpu);
              resource.reset();
            }};
  }

 private:
  int index_;
  std::string name_;
  RuntimeCalls calls_;
};

/// The kernels of one embedded image.
class KernelLibrary {
 public:
  KernelLibrary(std::shared_ptr<const Gpu> gpu, const unsigned char* image);

  const Gpu& gpu() const noexcept { return *gpu_; }
  /// Also loads its code, which at a first launch could have to wait for other kernels.
  cudaKernel_t find(const char* name) const;

 private:
  std::shared_ptr<const Gpu> gpu_;
  std::shared_ptr<std::remove_pointer_t<cudaLibrary_t>> library_;
};

struct Launch {
  Stream stream;
  dim3 blocks;
  unsigned threads;
};

template <class Signature>
class Kernel;

template <class... Parameters>
class Kernel<void(Parameters...)> {
 public:
  /// `library` must outlive it.
  Kernel(const KernelLibrary& library, const char* name) : gpu_(library.gpu()), kernel_(library.find(name)) {}

  void operator()(const Launch& launch, Parameters... arguments) const {
    std::array<void*, sizeof...(Parameters)> addresses{static_cast<void*>(&arguments)...};
    gpu_.check(gpu_.calls().cudaLaunchKernel(kernel_, launch.blocks, dim3(launch.threads), addresses.data(),
                                             0, cuda_stream(launch.stream)),
               "launch a kernel");
  }

 private:
  const Gpu& gpu_;
  cudaKernel_t kernel_;
};

}  // namespace collectives::detail

/// Declares a member that launches the kernel of that name, from the KernelLibrary called `library`.
// NOLINTBEGIN(bugprone-macro-parentheses): a member's name
#define COLLECTIVES_IMPORT_KERNEL(name) \
  Kernel<decltype(kernels::name)> name { library, #name }
// NOLINTEND(bugprone-macro-parentheses)
