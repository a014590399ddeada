// Thread blocks on the host. Each CUDA thread is a fiber, which runs until it must wait for others.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstdint>
#include <functional>

namespace emulation {

inline constexpr unsigned lanes = 32;
inline constexpr unsigned most_threads = 1024;

// NOLINTBEGIN(readability-identifier-naming)
inline uint3 threadIdx;
inline uint3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;
// NOLINTEND(readability-identifier-naming)

/// Runs `thread` for each thread of each block, one launch at a time in the whole process. A warp goes as far
/// as it can before the next starts, and the order of blocks, warps and lanes keeps changing, so a missing
/// barrier gives wrong results. A barrier that only some threads reach ends the process.
void run_blocks(dim3 blocks, unsigned threads, const std::function<void()>& thread);

void meet_block();
void meet_warp();
/// 0 and 1 in turn, for each thread.
unsigned next_slot();

/// Returns the value of each lane of the warp, valid until the next barrier. Two slots take turns, so that a
/// lane that is ahead overwrites nothing unread.
template <class T>
const std::array<T, lanes>& gather(T value) {
  static std::array<std::array<T, lanes>, 2> slots;
  std::array<T, lanes>& slot = slots[next_slot()];
  slot[threadIdx.x % lanes] = value;
  meet_warp();
  return slot;
}

/// Returns the value of the lane whose number differs by the bits of `distance`.
std::uint64_t exchange(std::uint64_t value, int distance);

}  // namespace emulation
