// The CUDA runtime calls that the library makes, without CUDA's types.
#pragma once

#include <collectives/types.h>

#include <cstddef>
#include <memory>
#include <string>

#include "base/errors.h"
#include "cuda/loader.h"

namespace collectives::detail {

/// Owners of a cudaStream_t and of a cudaEvent_t.
using OwnedStream = std::shared_ptr<void>;
using Event = std::shared_ptr<void>;

struct GpuProperties {
  std::string name;
  std::string uuid;
  /// The MIG slices of a card differ in their UUIDs, but not in this.
  std::string pci_address;
  std::size_t memory_bytes = 0;
  std::string compute_capability;
  bool prohibited = false;
};

/// Failures are thrown as ErrorCode::system. No call disturbs a graph capture on another stream. Streams,
/// events and memory are made and used with their device current, but any thread may drop them.
class Cuda {
 public:
  virtual ~Cuda() = default;

  virtual GpuProperties properties(int device) const = 0;
  virtual int current_device() const = 0;
  /// For good, so it is for the library's own threads.
  virtual void set_device(int device) const = 0;
  /// Makes a device current until pop_device(), unless it returns false. Going back by set_device() would
  /// make a context on device 0 for a thread that had chosen no device, and popping does not.
  virtual bool push_device(int device) const noexcept = 0;
  virtual void pop_device() const noexcept = 0;

  /// It does not wait for the default stream, nor that for it.
  virtual OwnedStream make_stream() const = 0;
  virtual bool is_capturing(Stream stream) const = 0;
  /// Whether it is cudaStreamPerThread, which names another stream on each thread.
  virtual bool is_per_thread(Stream stream) const noexcept = 0;
  /// It has no deadline, so it is for streams that hold only the library's own copies.
  virtual void synchronize(Stream stream) const = 0;

  virtual Event make_event(bool timed) const = 0;
  virtual void record(const Event& event, Stream stream) const = 0;
  virtual bool has_happened(const Event& event) const = 0;
  virtual void order_after(const Event& event, Stream stream) const = 0;
  virtual double seconds_between(const Event& start, const Event& end) const = 0;

  /// Device memory that exists from this point of `first` and is freed in the order of `last`, which must
  /// outlive it. Neither step waits for the device.
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes, Stream first, Stream last) const = 0;
  /// Freeing it waits for all that the device is doing.
  virtual std::shared_ptr<std::byte> allocate_pinned(std::size_t bytes) const = 0;
  /// In any direction. With pageable memory it may wait for the stream.
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) const = 0;
};

struct CudaInstallation {
  SharedLibrary driver{};
  SharedLibrary runtime{};
  int device_count = 0;
  /// Null if no GPU can be used, and then `problem` says why.
  const Cuda* cuda = nullptr;
  std::string problem{};
};

/// The first call loads CUDA, which happens once to a process. It makes no context.
const CudaInstallation& load_cuda();

/// Makes a device current for a scope.
class DeviceScope {
 public:
  DeviceScope(const Cuda& cuda, int device) : cuda_(cuda), pushed_(cuda.current_device() != device) {
    if (pushed_ && !cuda.push_device(device))
      throw_error(ErrorCode::system, "CUDA cannot use device {}", device);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (pushed_) cuda_.pop_device();
  }

 private:
  const Cuda& cuda_;
  bool pushed_;
};

}  // namespace collectives::detail
