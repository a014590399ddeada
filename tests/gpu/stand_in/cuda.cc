// The CUDA runtime, and the driver's contexts. STAND_IN_GPUS lists the visible devices by serial number, as
// in "0,1". Those from 100 are MIG slices, of the card that their tens name. No context may be made on the
// device that STAND_IN_FORBIDDEN_GPU names.
#include <cuda.h>
#include <sys/mman.h>

#include <array>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "gpu/stand_in/device.h"
#include "gpu/stand_in/hooks.h"

using namespace stand_in;
using Lock = std::lock_guard<std::recursive_mutex>;
using Time = std::chrono::steady_clock::time_point;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

struct CUgraph_st {
  struct Node {
    std::function<void()> run;
    std::shared_ptr<void> kernel_owner;
  };
  std::vector<Node> nodes;
};
struct CUgraphExec_st : CUgraph_st {};

struct CUevent_st {
  int device;
  Marker marker{};
  std::shared_ptr<Time> time{};
  cudaGraph_t captured_in = nullptr;
};

struct CUstream_st {
  int device = 0;
  bool destroyed = false;
  bool launch_pending = false;
  bool running = false;
  cudaGraph_t capture = nullptr;
  std::deque<std::function<void()>> tasks{};
  std::condition_variable_any filled{};
};

namespace {

struct Allocation {
  std::size_t bytes;
  int device;
  std::byte* contents;
};

struct Machine {
  std::recursive_mutex mutex;
  std::vector<int> serials;
  std::deque<CUstream_st> streams;  // the first ones are the devices' default streams
  std::vector<Marker> last_kernels;
  std::map<const std::byte*, Allocation, std::greater<>> allocations;
  std::map<const std::byte*, std::size_t, std::greater<>> pinned;
  std::map<std::string, long> calls;
  int captures = 0;
};

/// It is never destroyed, since its threads never end.
Machine& machine() {
  static Machine* const instance = [] {
    auto* made = new Machine;
    const char* const listed = std::getenv("STAND_IN_GPUS");
    std::istringstream list(listed != nullptr ? listed : "0,1,2,3");
    for (int serial = 0; list >> serial; list.ignore()) {
      made->streams.emplace_back().device = static_cast<int>(made->serials.size());
      made->serials.push_back(serial);
    }
    made->last_kernels.resize(made->serials.size());
    return made;
  }();
  return *instance;
}

thread_local int this_device = 0;
/// The devices that pushed contexts have displaced.
thread_local std::array<int, 8> displaced;
thread_local std::size_t pushes = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

cudaError_t failed(cudaError_t error) { return last_error = error; }
bool is_device(int device) { return device >= 0 && device < std::ssize(machine().serials); }

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(std::intptr_t{device} + 1); }

/// Nearly every call of the runtime makes a context on the current device, which is 0 until one is chosen.
void make_context(int device = this_device) {
  static const char* const forbidden = std::getenv("STAND_IN_FORBIDDEN_GPU");
  if (forbidden != nullptr && forbidden == std::to_string(device))
    broken_rule("a context was made on a GPU that is not this rank's");
}

void forbid_during_capture() {
  make_context();
  const Lock lock(machine().mutex);
  if (machine().captures > 0 && capture_mode != cudaStreamCaptureModeRelaxed) {
    broken_rule("a call that may wait, or an event query, ruins a capture");
  }
}

/// Work starts a little late, so that whoever does not wait for it sees the old data.
void serve(cudaStream_t stream) {
  std::unique_lock lock(machine().mutex);
  while (
      stream->filled.wait_for(lock, std::chrono::milliseconds(200), [&] { return !stream->tasks.empty(); })) {
    lock.unlock();
    nap();
    lock.lock();
    while (!stream->tasks.empty()) {
      std::function<void()> task = std::move(stream->tasks.front());
      stream->tasks.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
    }
  }
  stream->running = false;
}

void enqueue(cudaStream_t stream, std::function<void()> task) {
  const Lock lock(machine().mutex);
  stream = resolve(stream);
  if (stream->launch_pending) broken_rule("work was put on a stream while an NCCL call on it is in progress");
  if (stream->capture != nullptr) return stream->capture->nodes.push_back({std::move(task), nullptr});
  stream->tasks.push_back(std::move(task));
  if (!std::exchange(stream->running, true)) std::thread(serve, stream).detach();
  stream->filled.notify_one();
}

std::mutex marker_mutex;
std::condition_variable& marker_set() {
  static auto* const changed = new std::condition_variable;
  return *changed;
}

Marker mark(cudaStream_t stream, const std::shared_ptr<Time>& time = nullptr) {
  auto marker = std::make_shared<std::atomic<bool>>(false);
  enqueue(stream, [marker, time] {
    if (time) *time = std::chrono::steady_clock::now();
    const std::lock_guard lock(marker_mutex);
    *marker = true;
    marker_set().notify_all();
  });
  return marker;
}

enum class Place { device, pinned, pageable };

Place place_of(const void* address) {
  const Lock lock(machine().mutex);
  const auto* const at = static_cast<const std::byte*>(address);
  const auto on_device = machine().allocations.lower_bound(at);
  if (on_device != machine().allocations.end() && at < on_device->first + on_device->second.bytes)
    return Place::device;
  const auto pinned = machine().pinned.lower_bound(at);
  return pinned != machine().pinned.end() && at < pinned->first + pinned->second ? Place::pinned
                                                                                 : Place::pageable;
}

}  // namespace

namespace stand_in {

void broken_rule(std::string_view rule) {
  (void)std::fprintf(stderr, "stand-in: %.*s\n", static_cast<int>(rule.size()), rule.data());
  std::abort();
}

void count_call(const char* function) {
  const Lock lock(machine().mutex);
  ++machine().calls[function];
}

void nap() { std::this_thread::sleep_for(std::chrono::microseconds(10)); }

void await(const Marker& marker) {
  std::unique_lock lock(marker_mutex);
  marker_set().wait(lock, [&] { return !marker || *marker; });
}

int current_device() { return this_device; }

std::byte* device_bytes(const void* address, std::size_t bytes, int device) {
  const Lock lock(machine().mutex);
  if (place_of(address) != Place::device) broken_rule("a kernel was given memory that is not the device's");
  const auto& [start, allocation] =
      *machine().allocations.lower_bound(static_cast<const std::byte*>(address));
  const auto offset = static_cast<std::size_t>(static_cast<const std::byte*>(address) - start);
  if (offset + bytes > allocation.bytes) broken_rule("an access runs past the end of device memory");
  if (allocation.device != device) broken_rule("the memory is on another device");
  return allocation.contents + offset;
}

cudaStream_t resolve(cudaStream_t stream) {
  const Lock lock(machine().mutex);
  if (stream == cudaStreamLegacy) stream = nullptr;
  if (stream == cudaStreamPerThread) {
    thread_local std::array<cudaStream_t, 8> own;
    cudaStream_t& mine = own.at(this_device);
    if (mine == nullptr) (mine = &machine().streams.emplace_back())->device = this_device;
    return mine;
  }
  if (stream != nullptr && stream->destroyed) broken_rule("a stream was used after it was destroyed");
  return stream != nullptr ? stream : &machine().streams.at(this_device);
}

int device_of(cudaStream_t stream) { return resolve(stream)->device; }

void set_launch_pending(cudaStream_t stream, bool pending) {
  const Lock lock(machine().mutex);
  stream->launch_pending = pending;
}

Marker launch_kernel(cudaStream_t stream, std::function<void()> kernel, const std::shared_ptr<void>& owner) {
  const Lock lock(machine().mutex);
  stream = resolve(stream);
  if (stream->capture != nullptr) {
    stream->capture->nodes.push_back({std::move(kernel), owner});
    return nullptr;
  }
  Marker& last = machine().last_kernels[stream->device];
  enqueue(stream, [before = last] { await(before); });
  enqueue(stream, std::move(kernel));
  return last = mark(stream);
}

Marker last_kernel(int device) {
  const Lock lock(machine().mutex);
  return machine().last_kernels[device];
}

}  // namespace stand_in

long stand_in_calls_to(const char* function) {
  const Lock lock(machine().mutex);
  return machine().calls[function];
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorNoDevice ? "no CUDA-capable device is detected" : "the stand-in refused the call";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(machine().serials.size());
  return *count == 0 ? failed(cudaErrorNoDevice) : cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!is_device(device)) return failed(cudaErrorInvalidDevice);
  *properties = {};
  std::string_view("Stand-in (not a GPU)").copy(properties->name, sizeof properties->name);
  const int serial = machine().serials[device];
  properties->uuid.bytes[15] = static_cast<char>(serial);
  properties->pciBusID = serial < 100 ? serial : serial / 10 * 10;
  properties->totalGlobalMem = std::size_t{1} << 30;
  properties->major = 9;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int /*device*/) {
  *value = 0;
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  *device = this_device;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  if (!is_device(device)) return failed(cudaErrorInvalidDevice);
  make_context(this_device = device);
  return cudaSuccess;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return is_device(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  make_context(device);
  *context = context_of(device);
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = context_of(this_device);
  return CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  displaced.at(pushes++) = std::exchange(this_device, reinterpret_cast<std::intptr_t>(context) - 1);
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = context_of(std::exchange(this_device, displaced.at(--pushes)));
  return CUDA_SUCCESS;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const Lock lock(machine().mutex);
  make_context();
  count_call(__func__);
  *stream = &machine().streams.emplace_back();
  (*stream)->device = this_device;
  return cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Lock lock(machine().mutex);
  make_context();
  count_call(__func__);
  resolve(stream)->destroyed = true;
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  forbid_during_capture();
  count_call(__func__);
  if (resolve(stream)->capture != nullptr) broken_rule("a stream was waited for while it is captured");
  await(mark(stream));
  return cudaSuccess;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  enqueue(stream, [=] { function(argument); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  make_context();
  count_call(__func__);
  *event = new CUevent_st{this_device};
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  make_context();
  count_call(__func__);
  delete event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Lock lock(machine().mutex);
  make_context();
  if (event->device != device_of(stream)) broken_rule("an event was recorded on another device's stream");
  event->captured_in = resolve(stream)->capture;
  event->time = std::make_shared<Time>();
  event->marker = mark(stream, event->time);
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  forbid_during_capture();
  const Lock lock(machine().mutex);
  if (event->captured_in != nullptr) broken_rule("an event that was recorded in a capture was queried");
  return !event->marker || *event->marker ? cudaSuccess : failed(cudaErrorNotReady);
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (cudaEventQuery(start) != cudaSuccess || cudaEventQuery(end) != cudaSuccess) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Lock lock(machine().mutex);
  make_context();
  if (event->captured_in != resolve(stream)->capture)
    broken_rule("a dependency crosses the edge of a capture");
  if (event->captured_in == nullptr) enqueue(stream, [marker = event->marker] { await(marker); });
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** address, std::size_t bytes, cudaStream_t stream) {
  forbid_during_capture();
  count_call(__func__);
  *address = ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return failed(cudaErrorMemoryAllocation);
  const Lock lock(machine().mutex);
  machine().allocations[static_cast<std::byte*>(*address)] = {bytes, device_of(stream), new std::byte[bytes]};
  return cudaSuccess;
}
cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  make_context();
  count_call(__func__);
  enqueue(stream, [address] {
    const Lock lock(machine().mutex);
    const Allocation allocation = machine().allocations.extract(static_cast<std::byte*>(address)).mapped();
    delete[] allocation.contents;
    ::munmap(address, allocation.bytes);
  });
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  forbid_during_capture();
  const Lock lock(machine().mutex);
  count_call(__func__);
  machine().calls["pinned bytes"] += static_cast<long>(bytes);
  *address = new std::byte[bytes];
  machine().pinned[static_cast<std::byte*>(*address)] = bytes;
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* address) {
  forbid_during_capture();
  await(last_kernel(this_device));
  const Lock lock(machine().mutex);
  count_call(__func__);
  machine().pinned.erase(static_cast<std::byte*>(address));
  delete[] static_cast<std::byte*>(address);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  make_context();
  const int device = device_of(stream);
  const Place target = place_of(to);
  const Place source = place_of(from);
  enqueue(stream, [=] {
    std::memcpy(target == Place::device ? device_bytes(to, bytes, device) : to,
                source == Place::device ? device_bytes(from, bytes, device) : from, bytes);
  });
  if (target == Place::pageable || source == Place::pageable) cudaStreamSynchronize(stream);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  make_context();
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const Lock lock(machine().mutex);
  make_context();
  *status = resolve(stream)->capture != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const Lock lock(machine().mutex);
  stream->capture = new CUgraph_st;
  ++machine().captures;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const Lock lock(machine().mutex);
  *graph = std::exchange(stream->capture, nullptr);
  --machine().captures;
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long /*flags*/) {
  *instance = new CUgraphExec_st{*graph};
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  for (const auto& [run, kernel_owner] : instance->nodes) {
    kernel_owner ? void(launch_kernel(stream, run, kernel_owner)) : enqueue(stream, run);
  }
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
  delete instance;
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
