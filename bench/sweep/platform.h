#pragma once

#include <collectives/communicator.h>

#include <chrono>
#include <cstring>
#include <memory>

#include "base/clock.h"
#include "workload/case.h"
#include "workload/invoke.h"

namespace collectives::bench {

/// Who makes the calls: this library, or NCCL alone on one of its two kinds of communicator.
enum class Caller { library, bare_non_blocking, bare_blocking };

/// Where the sweep's buffers live, and how its calls are made and timed.
class Platform {
 public:
  virtual ~Platform() = default;

  virtual Device device() const = 0;
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes) = 0;
  /// Between host memory and allocate()'s, in either direction.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  /// Only a GPU has a choice.
  virtual void choose(Caller /*caller*/) {}
  /// Makes the call `times` times, and returns the seconds until the last has finished.
  virtual double run(const Case& call, const Arguments& arguments, int times) = 0;
};

class CpuPlatform : public Platform {
 public:
  explicit CpuPlatform(const Communicator& group) : group_(group) {}

  Device device() const override { return Device::cpu(); }
  std::shared_ptr<std::byte> allocate(std::size_t bytes) override { return allocate_host(bytes); }
  void copy(void* to, const void* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }
  double run(const Case& call, const Arguments& arguments, int times) override {
    const auto start = detail::Clock::now();
    for (int i = 0; i < times; ++i) invoke(group_, call, arguments);
    return std::chrono::duration<double>(detail::Clock::now() - start).count();
  }

 private:
  Communicator group_;
};

}  // namespace collectives::bench
