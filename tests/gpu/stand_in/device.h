// A pretend GPU, stricter than a real one: a mistake that hardware may let pass ends the process.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <string_view>

namespace stand_in {

[[noreturn]] void broken_rule(std::string_view rule);
void count_call(const char* function);
/// A moment's sleep, for the loops that wait.
void nap();

/// Set once a point in a stream has been passed.
using Marker = std::shared_ptr<std::atomic<bool>>;
void await(const Marker& marker);

int current_device();
/// Where a kernel finds device memory. The addresses that cudaMalloc returns fault when they are touched.
std::byte* device_bytes(const void* address, std::size_t bytes, int device);

/// The stream's device, which for the default stream is the current one.
int device_of(cudaStream_t stream);
/// The same stream, named in a way that does not depend on the current device.
cudaStream_t resolve(cudaStream_t stream);
/// While a launch is pending on a stream, nothing else may be put on it.
void set_launch_pending(cudaStream_t stream, bool pending);

/// A device runs its NCCL kernels one at a time, in the order of their launches, as a busy one may. A graph
/// that captures the kernel holds `owner`. The result is null in that case.
Marker launch_kernel(cudaStream_t stream, std::function<void()> kernel, const std::shared_ptr<void>& owner);
/// The end of the last kernel that was launched on the device, if any.
Marker last_kernel(int device);

}  // namespace stand_in
