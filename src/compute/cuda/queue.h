// An engine's stream, as several threads share it.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "cuda/gpu.h"

namespace collectives::detail {

/// While one thread captures the stream, the others' work takes a detour: a second stream, which starts where
/// the first had got to and which the first then waits for. So the work keeps its order and stays out of the
/// graph, and nobody waits for the capture to end.
class GpuQueue : public std::enable_shared_from_this<GpuQueue> {
 public:
  /// The right to issue work. An operation's kernels pass data through the engine's workspace, so they are
  /// all issued in one turn.
  class Turn {
   public:
    explicit Turn(GpuQueue& queue) : scope_(*queue.gpu_), lock_(queue.mutex_), queue_(queue) {}

    /// The stream is being captured if this thread is the one that records.
    Stream stream() const noexcept { return queue_.is_recording() ? queue_.stream() : running_stream(); }
    /// One that is not being captured.
    Stream running_stream() const noexcept;

   private:
    Gpu::Scope scope_;
    std::lock_guard<std::mutex> lock_;
    GpuQueue& queue_;
  };

  using Graph = std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>>;

  /// Make it with std::make_shared.
  explicit GpuQueue(std::shared_ptr<const Gpu> gpu);

  const Gpu& gpu() const noexcept { return *gpu_; }
  Stream stream() const noexcept { return stream_.get(); }
  /// Whether this thread is inside capture().
  bool is_recording() const noexcept { return recorder_ == std::this_thread::get_id(); }
  /// Throws invalid_argument if it is.
  void forbid_recording(const char* action) const;

  /// Memory that is made and freed in the order of the queue, which it keeps alive.
  std::shared_ptr<std::byte> reserve(std::size_t bytes);
  /// Zeroed device memory.
  std::shared_ptr<std::byte> allocate(std::size_t bytes);
  /// Waits for the work so far, without holding up other threads.
  void wait();
  Graph capture(const std::function<void()>& operations);

 private:
  void hand_over(const OwnedStream& from, const OwnedStream& to) const;
  cudaError_t end_capture(cudaGraph_t& graph);

  std::shared_ptr<const Gpu> gpu_;
  OwnedStream stream_;
  OwnedStream detour_;
  Event junction_;
  Event progress_;
  std::mutex capture_mutex_;
  std::mutex mutex_;
  /// Written only in a Turn.
  std::atomic<std::thread::id> recorder_;
};

}  // namespace collectives::detail
