// The calls of the runtime that kernels need, on top of the stand-in's streams and memory.
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <string>

#include "compute/cuda/emulation/registry.h"

namespace emulation {
namespace {

// These are never destroyed, since the stand-in's threads never end.
std::map<std::string, Binder>& binders() {
  static auto* const instance = new std::map<std::string, Binder>;
  return *instance;
}

/// A graph may run it any number of times.
std::function<void()>* keep_for_good(std::function<void()> work) {
  static std::mutex mutex;
  static auto* const kept = new std::list<std::function<void()>>;
  const std::lock_guard lock(mutex);
  return &kept->emplace_back(std::move(work));
}

}  // namespace

void add_kernel(const char* name, Binder binder) {
  if (!binders().emplace(name, std::move(binder)).second) stand_in::broken_rule("two kernels share a name");
}

void enqueue(cudaStream_t stream, std::function<void(int device)> work) {
  using Work = std::function<void()>;
  const int device = stand_in::device_of(stream);
  if (device != stand_in::current_device())
    stand_in::broken_rule("a launch's stream is not the current device's");
  Work bound = [work = std::move(work), device] { work(device); };
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(stream, &status);
  if (status == cudaStreamCaptureStatusNone) {
    const auto run_once = [](void* task) { (*std::unique_ptr<Work>(static_cast<Work*>(task)))(); };
    cudaLaunchHostFunc(stream, run_once, new Work(std::move(bound)));
  } else {
    cudaLaunchHostFunc(
        stream, [](void* task) { (*static_cast<Work*>(task))(); }, keep_for_good(std::move(bound)));
  }
}

}  // namespace emulation

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  while (cudaEventQuery(event) == cudaErrorNotReady) {
    cudaGetLastError();
    stand_in::nap();
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, std::size_t bytes, cudaStream_t stream) {
  emulation::enqueue(
      stream, [=](int device) { std::memset(stand_in::device_bytes(address, bytes, device), value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* image, cudaJitOption* /*options*/,
                                void** /*values*/, unsigned /*count*/, cudaLibraryOption* /*library_options*/,
                                void** /*library_values*/, unsigned /*library_count*/) {
  constexpr std::uint32_t fatbin_magic = 0xba55ed50;
  if (*static_cast<const std::uint32_t*>(image) != fatbin_magic) return cudaErrorInvalidKernelImage;
  *library = reinterpret_cast<cudaLibrary_t>(new char);  // so that a leak is seen
  return cudaSuccess;
}
cudaError_t cudaLibraryUnload(cudaLibrary_t library) {
  delete reinterpret_cast<char*>(library);
  return cudaSuccess;
}
cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t /*library*/, const char* name) {
  const auto found = emulation::binders().find(name);
  if (found == emulation::binders().end()) return cudaErrorSymbolNotFound;
  *kernel = reinterpret_cast<cudaKernel_t>(&found->second);
  return cudaSuccess;
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {};
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** arguments,
                             std::size_t shared_bytes, cudaStream_t stream) {
  const auto within = [](unsigned count, unsigned most) { return count >= 1 && count <= most; };
  if (!within(blocks.x, 0x7fffffff) || !within(blocks.y, 65535) || !within(blocks.z, 65535)) {
    return cudaErrorInvalidConfiguration;
  }
  if (threads.y != 1 || threads.z != 1 || shared_bytes != 0) {
    stand_in::broken_rule("the emulation has only blocks of one dimension, with static shared memory");
  }
  const emulation::Launched launched = (*static_cast<const emulation::Binder*>(kernel))(arguments);
  emulation::enqueue(stream, [=](int device) { launched(device, blocks, threads.x); });
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
