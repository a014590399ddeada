// Lets the host's compiler build a kernel's own source. Include this, then the .cu file, and name each kernel
// with COLLECTIVES_EMULATE.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <tuple>

#include "compute/cuda/emulation/blocks.h"
#include "compute/cuda/emulation/registry.h"

// NOLINTBEGIN(readability-identifier-naming)

// Blocks run one at a time.
#undef __shared__
#define __shared__ static

using emulation::blockDim;
using emulation::blockIdx;
using emulation::gridDim;
using emulation::threadIdx;

inline void __syncthreads() { emulation::meet_block(); }
inline void __syncwarp() { emulation::meet_warp(); }

template <class T>
T __shfl_xor_sync(unsigned /*every lane*/, T value, int distance) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulation::exchange(bits, distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int byte = 0; byte < 4; ++byte) result |= (bytes >> (selector >> byte * 4 & 7) * 8 & 0xff) << byte * 8;
  return result;
}

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

// NOLINTEND(readability-identifier-naming)

namespace emulation {

/// Device addresses fault on the host, so a kernel gets those of the memory behind them.
template <class T>
T as_kernel_sees(T argument, int device) {
  if constexpr (std::is_pointer_v<T>) {
    if (argument != nullptr) argument = reinterpret_cast<T>(stand_in::device_bytes(argument, 0, device));
  } else if constexpr (requires { argument.data; }) {
    argument.data = as_kernel_sees(argument.data, device);
  }
  return argument;
}

template <class... Parameters>
bool emulate(const char* name, void (*kernel)(Parameters...)) {
  add_kernel(name, [kernel](void** addresses) {
    std::tuple<Parameters...> arguments;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): an argument may be a pointer
    std::apply([&](auto&... each) { (std::memcpy(&each, *addresses++, sizeof each), ...); }, arguments);
    return [kernel, arguments](int device, dim3 blocks, unsigned threads) {
      const auto seen =
          std::apply([&](auto... each) { return std::tuple(as_kernel_sees(each, device)...); }, arguments);
      run_blocks(blocks, threads, [&] { std::apply(kernel, seen); });
    };
  });
  return true;
}

}  // namespace emulation

#define COLLECTIVES_EMULATE(kernel) \
  [[maybe_unused]] static const bool emulates_##kernel = ::emulation::emulate(#kernel, &(kernel))
