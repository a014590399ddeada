#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace collectives::detail {

// A library that is loaded at run time.
struct LibraryReport {
  std::string version;  // "13.0"; empty if the library was not found
  std::string path;     // likewise
  std::string problem;  // why it cannot be used; empty if it can
};

struct GpuDeviceReport {
  int index = 0;  // as Device::cuda() takes it
  std::string name;
  std::string uuid;  // "GPU-..." as nvidia-smi prints it
  std::size_t memory_bytes = 0;
  std::string compute_capability;  // "9.0"
  std::string problem;             // why it cannot be used; empty if it can
};

struct GpuReport {
  LibraryReport driver;  // its version is the newest CUDA that it supports
  LibraryReport runtime;
  LibraryReport nccl;
  std::vector<GpuDeviceReport> gpus;
  std::string problem;  // why this process can use no GPU; empty if it can use one
};

// Loads CUDA and NCCL if they are there. Never throws, and creates no CUDA context.
GpuReport gpu_report();

}  // namespace collectives::detail
