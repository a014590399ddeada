#include "compute/cuda/queue.h"

#include "base/errors.h"

namespace collectives::detail {

Stream GpuQueue::Turn::running_stream() const noexcept {
  return queue_.recorder_ == std::thread::id() ? queue_.stream_.get() : queue_.detour_.get();
}

GpuQueue::GpuQueue(std::shared_ptr<const Gpu> gpu) : gpu_(std::move(gpu)) {
  const Gpu::Scope scope(*gpu_);
  stream_ = gpu_->own(gpu_->cuda().make_stream());
  detour_ = gpu_->own(gpu_->cuda().make_stream());
  junction_ = gpu_->own(gpu_->cuda().make_event(false));
  progress_ = gpu_->own(gpu_->cuda().make_event(false));
}

void GpuQueue::forbid_recording(const char* action) const {
  if (is_recording())
    throw_invalid("cannot {} inside record(), which keeps only operations on the GPU", action);
}

std::shared_ptr<std::byte> GpuQueue::reserve(std::size_t bytes) {
  forbid_recording("allocate");
  void* data = nullptr;
  {
    const Turn turn(*this);
    gpu_->check(gpu_->calls().cudaMallocAsync(&data, bytes, cuda_stream(turn.stream())),
                fmt::format("allocate {} bytes on cuda:{}", bytes, gpu_->index()).c_str());
  }
  return {static_cast<std::byte*>(data), [self = shared_from_this()](void* address) {
            const Turn turn(*self);
            self->gpu_->calls().cudaFreeAsync(address, cuda_stream(turn.running_stream()));
          }};
}

std::shared_ptr<std::byte> GpuQueue::allocate(std::size_t bytes) {
  std::shared_ptr<std::byte> memory = reserve(bytes);
  const Turn turn(*this);
  gpu_->check(gpu_->calls().cudaMemsetAsync(memory.get(), 0, bytes, cuda_stream(turn.stream())),
              "zero device memory");
  return memory;
}

void GpuQueue::wait() {
  const Gpu::Scope scope(*gpu_);
  {
    const Turn turn(*this);
    gpu_->cuda().record(progress_, turn.running_stream());
  }
  // Another thread may move the event meanwhile, but only to a later point.
  gpu_->check(gpu_->calls().cudaEventSynchronize(static_cast<cudaEvent_t>(progress_.get())),
              "finish the device's operations");
}

void GpuQueue::hand_over(const OwnedStream& from, const OwnedStream& to) const {
  gpu_->cuda().record(junction_, from.get());
  gpu_->cuda().order_after(junction_, to.get());
}

cudaError_t GpuQueue::end_capture(cudaGraph_t& graph) {
  const Turn turn(*this);
  const cudaError_t result = gpu_->calls().cudaStreamEndCapture(cuda_stream(stream()), &graph);
  recorder_ = std::thread::id();
  hand_over(detour_, stream_);
  return result;
}

GpuQueue::Graph GpuQueue::capture(const std::function<void()>& operations) {
  forbid_recording("call record()");
  const RuntimeCalls& calls = gpu_->calls();
  const std::lock_guard one_at_a_time(capture_mutex_);
  {
    const Turn turn(*this);
    hand_over(stream_, detour_);
    // The other modes forbid calls that have nothing to do with this stream.
    gpu_->check(calls.cudaStreamBeginCapture(cuda_stream(stream()), cudaStreamCaptureModeRelaxed),
                "start a recording");
    recorder_ = std::this_thread::get_id();
  }
  std::exception_ptr failure;
  try {
    operations();
  } catch (...) {
    failure = std::current_exception();
  }

  const Gpu::Scope scope(*gpu_);
  cudaGraph_t graph = nullptr;
  const cudaError_t ended = end_capture(graph);
  const std::unique_ptr<std::remove_pointer_t<cudaGraph_t>, decltype(calls.cudaGraphDestroy)> owner(
      graph, calls.cudaGraphDestroy);
  if (failure) {
    if (ended != cudaSuccess) calls.cudaGetLastError();
    std::rethrow_exception(failure);
  }
  gpu_->check(ended, "finish a recording");
  cudaGraphExec_t instance = nullptr;
  gpu_->check(calls.cudaGraphInstantiate(&instance, graph, 0), "make a graph of a recording");
  return gpu_->own(Graph(instance, calls.cudaGraphExecDestroy));
}

}  // namespace collectives::detail
