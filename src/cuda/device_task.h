#pragma once

#include <functional>
#include <future>
#include <thread>

#include "base/clock.h"
#include "cuda/runtime.h"

namespace collectives::detail {

/// Runs a function on a thread of its own, with a device current. That spares the caller's thread the
/// calls that free things, which can wait for ever, and those in which NCCL sets the device.
class DeviceTask {
 public:
  /// What `body` has captured is destroyed on that thread too.
  DeviceTask(const Cuda& cuda, int device, std::function<void()> body);
  DeviceTask(const DeviceTask&) = delete;
  DeviceTask& operator=(const DeviceTask&) = delete;
  /// An unfinished task goes on alone.
  ~DeviceTask();

  /// Waits for it, and rethrows.
  void get();
  void wait_for(Milliseconds patience);

 private:
  std::future<void> result_;
  std::thread thread_;
};

}  // namespace collectives::detail
