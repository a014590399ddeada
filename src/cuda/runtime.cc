#include "cuda/runtime.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <vector>

namespace collectives::detail {
namespace {

cudaStream_t raw(Stream stream) { return static_cast<cudaStream_t>(stream.handle()); }
cudaEvent_t raw(const Event& event) { return static_cast<cudaEvent_t>(event.get()); }

std::string format_version(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

struct Api {
  SharedLibrary& library;
  // NOLINTBEGIN(readability-identifier-naming)
  COLLECTIVES_IMPORT(cudaDeviceGetAttribute);
  COLLECTIVES_IMPORT(cudaDriverGetVersion);
  COLLECTIVES_IMPORT(cudaEventCreateWithFlags);
  COLLECTIVES_IMPORT(cudaEventDestroy);
  COLLECTIVES_IMPORT(cudaEventElapsedTime);
  COLLECTIVES_IMPORT(cudaEventQuery);
  COLLECTIVES_IMPORT(cudaEventRecord);
  COLLECTIVES_IMPORT(cudaFreeAsync);
  COLLECTIVES_IMPORT(cudaFreeHost);
  COLLECTIVES_IMPORT(cudaGetDevice);
  COLLECTIVES_IMPORT(cudaGetDeviceCount);
  COLLECTIVES_IMPORT(cudaGetDeviceProperties);
  COLLECTIVES_IMPORT(cudaGetErrorString);
  COLLECTIVES_IMPORT(cudaGetLastError);
  COLLECTIVES_IMPORT(cudaHostAlloc);
  COLLECTIVES_IMPORT(cudaMallocAsync);
  COLLECTIVES_IMPORT(cudaMemcpyAsync);
  COLLECTIVES_IMPORT(cudaPeekAtLastError);
  COLLECTIVES_IMPORT(cudaRuntimeGetVersion);
  COLLECTIVES_IMPORT(cudaSetDevice);
  COLLECTIVES_IMPORT(cudaStreamCreateWithFlags);
  COLLECTIVES_IMPORT(cudaStreamDestroy);
  COLLECTIVES_IMPORT(cudaStreamIsCapturing);
  COLLECTIVES_IMPORT(cudaStreamSynchronize);
  COLLECTIVES_IMPORT(cudaStreamWaitEvent);
  COLLECTIVES_IMPORT(cudaThreadExchangeStreamCaptureMode);
  // NOLINTEND(readability-identifier-naming)
};

struct DriverApi {
  SharedLibrary& library;
  // NOLINTBEGIN(readability-identifier-naming)
  COLLECTIVES_IMPORT(cuCtxPopCurrent);
  COLLECTIVES_IMPORT(cuCtxPushCurrent);
  COLLECTIVES_IMPORT(cuDeviceGet);
  COLLECTIVES_IMPORT(cuDevicePrimaryCtxRetain);
  // NOLINTEND(readability-identifier-naming)
};

class Runtime final : public Cuda {
 public:
  Runtime(const Api& api, const DriverApi& driver, int devices)
      : api_(api), driver_(driver), contexts_(static_cast<std::size_t>(devices)) {}

  GpuProperties properties(int device) const override {
    cudaDeviceProp found{};
    int mode = 0;
    check(api_.cudaGetDeviceProperties(&found, device), "describe a GPU");
    check(api_.cudaDeviceGetAttribute(&mode, cudaDevAttrComputeMode, device), "describe a GPU");
    std::string uuid = "GPU";
    for (std::size_t at = 0; at < sizeof found.uuid.bytes; ++at) {
      const bool starts_field = at == 0 || at == 4 || at == 6 || at == 8 || at == 10;
      uuid +=
          fmt::format("{}{:02x}", starts_field ? "-" : "", static_cast<unsigned char>(found.uuid.bytes[at]));
    }
    return {found.name,
            uuid,
            fmt::format("{:04x}:{:02x}:{:02x}", found.pciDomainID, found.pciBusID, found.pciDeviceID),
            found.totalGlobalMem,
            fmt::format("{}.{}", found.major, found.minor),
            mode == cudaComputeModeProhibited};
  }
  int current_device() const override {
    int device = 0;
    check(api_.cudaGetDevice(&device), "tell the current device");
    return device;
  }
  void set_device(int device) const override { check(api_.cudaSetDevice(device), "use the device"); }
  bool push_device(int device) const noexcept override {
    if (device < 0 || device >= std::ssize(contexts_)) return false;
    CUcontext context = contexts_[device];
    if (context == nullptr) {
      CUdevice handle = 0;
      if (driver_.cuDeviceGet(&handle, device) != CUDA_SUCCESS ||
          driver_.cuDevicePrimaryCtxRetain(&context, handle) != CUDA_SUCCESS) {
        return false;
      }
      contexts_[device] = context;
    }
    return driver_.cuCtxPushCurrent(context) == CUDA_SUCCESS;
  }
  void pop_device() const noexcept override {
    CUcontext popped = nullptr;
    driver_.cuCtxPopCurrent(&popped);
  }

  OwnedStream make_stream() const override {
    cudaStream_t stream = nullptr;
    check(api_.cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "make a stream");
    return own(stream, api_.cudaStreamDestroy);
  }
  bool is_capturing(Stream stream) const override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(api_.cudaStreamIsCapturing(raw(stream), &status), "use the stream");
    return status != cudaStreamCaptureStatusNone;
  }
  bool is_per_thread(Stream stream) const noexcept override { return raw(stream) == cudaStreamPerThread; }
  void synchronize(Stream stream) const override {
    check(relaxed(api_.cudaStreamSynchronize, raw(stream)), "finish a copy");
  }

  Event make_event(bool timed) const override {
    cudaEvent_t event = nullptr;
    check(api_.cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming),
          "make an event");
    return own(event, api_.cudaEventDestroy);
  }
  void record(const Event& event, Stream stream) const override {
    check(api_.cudaEventRecord(raw(event), raw(stream)), "record an event on the stream");
  }
  bool has_happened(const Event& event) const override {
    const cudaError_t result = relaxed(api_.cudaEventQuery, raw(event));
    if (result != cudaErrorNotReady) {
      check(result, "finish the work on a stream");
    } else if (api_.cudaPeekAtLastError() == cudaErrorNotReady) {
      api_.cudaGetLastError();  // or the application would find it
    }
    return result == cudaSuccess;
  }
  void order_after(const Event& event, Stream stream) const override {
    check(api_.cudaStreamWaitEvent(raw(stream), raw(event), 0), "order a stream after an event");
  }
  double seconds_between(const Event& start, const Event& end) const override {
    float milliseconds = 0;
    check(api_.cudaEventElapsedTime(&milliseconds, raw(start), raw(end)), "time two events");
    return static_cast<double>(milliseconds) / 1000;
  }

  std::shared_ptr<std::byte> allocate(std::size_t bytes, Stream first, Stream last) const override {
    void* data = nullptr;
    check(relaxed(api_.cudaMallocAsync, &data, bytes, raw(first)), "allocate device memory");
    // Another thread may free it, and the default stream waits for every thread's own.
    if (raw(last) == cudaStreamPerThread) last = Stream();
    return own(static_cast<std::byte*>(data),
               [this, last](void* memory) { relaxed(api_.cudaFreeAsync, memory, raw(last)); });
  }
  std::shared_ptr<std::byte> allocate_pinned(std::size_t bytes) const override {
    void* data = nullptr;
    check(relaxed(api_.cudaHostAlloc, &data, bytes, unsigned{cudaHostAllocDefault}),
          "allocate pinned memory");
    return own(static_cast<std::byte*>(data), [this](void* memory) { relaxed(api_.cudaFreeHost, memory); });
  }
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) const override {
    if (bytes == 0) return;
    check(relaxed(api_.cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, raw(stream)), "copy a buffer");
  }

 private:
  /// No context can be pushed once the process is exiting, and then it no longer matters.
  template <class T, class Destroy>
  std::shared_ptr<T> own(T* resource, Destroy destroy) const {
    return {resource, [this, destroy, device = current_device()](T* dropped) {
              const bool pushed = push_device(device);
              destroy(dropped);
              if (pushed) pop_device();
            }};
  }

  void check(cudaError_t result, const char* action) const {
    if (result == cudaSuccess) return;
    api_.cudaGetLastError();
    throw_error(ErrorCode::system, "CUDA cannot {}: {}", action, api_.cudaGetErrorString(result));
  }

  /// By default a call that may wait, from any thread, ruins every capture in the process.
  template <class Function, class... Args>
  cudaError_t relaxed(Function function, Args... args) const {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    api_.cudaThreadExchangeStreamCaptureMode(&mode);
    const cudaError_t result = function(args...);
    api_.cudaThreadExchangeStreamCaptureMode(&mode);
    return result;
  }

  Api api_;
  DriverApi driver_;
  mutable std::vector<std::atomic<CUcontext>> contexts_;  // the devices' primary ones, from their first push
};

/// It is never destroyed, since the library's threads may outlive main().
const CudaInstallation* install() {
  auto* found = new CudaInstallation{.driver = open_system_library("libcuda.so.1")};
  const std::string soname = fmt::format("libcudart.so.{}", CUDART_VERSION / 1000);
  if (found->driver.handle == nullptr) {
    found->problem = found->driver.problem = "there is no NVIDIA driver (" + found->driver.problem + ")";
    found->runtime.problem = "it needs the NVIDIA driver";
    return found;
  }
  found->runtime = open_toolkit_library(soname);
  const Api api{found->runtime};
  const DriverApi driver{found->driver};
  found->problem = found->driver.problem.empty() ? found->runtime.problem : found->driver.problem;
  if (!found->problem.empty()) return found;
  int version = 0;
  if (api.cudaDriverGetVersion(&version) == cudaSuccess) found->driver.version = format_version(version);
  if (api.cudaRuntimeGetVersion(&version) == cudaSuccess) found->runtime.version = format_version(version);
  const cudaError_t result = api.cudaGetDeviceCount(&found->device_count);
  if (result == cudaSuccess && found->device_count > 0) {
    found->cuda = new Runtime(api, driver, found->device_count);
    return found;
  }
  api.cudaGetLastError();
  found->device_count = 0;
  found->problem = api.cudaGetErrorString(result == cudaSuccess ? cudaErrorNoDevice : result);
  if (result == cudaErrorInsufficientDriver) found->driver.problem = found->problem;
  return found;
}

}  // namespace

const CudaInstallation& load_cuda() {
  static const CudaInstallation* const installation = install();
  return *installation;
}

}  // namespace collectives::detail
