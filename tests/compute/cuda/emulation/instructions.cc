// The instructions of instructions.cuh, with the layouts of the PTX manual.
#include "compute/cuda/instructions.cuh"

#include <cuda_fp16.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "compute/cuda/emulation/blocks.h"
#include "gpu/stand_in/device.h"

namespace collectives::detail::kernels {
namespace {

using emulation::gather;
using emulation::threadIdx;

unsigned group_of_lane() { return threadIdx.x % emulation::lanes / 4; }
unsigned place_in_group() { return threadIdx.x % 4; }

void check_alignment(const void* address) {
  if (reinterpret_cast<std::uintptr_t>(address) % 16 != 0)
    stand_in::broken_rule("an address is not aligned to 16 bytes");
}

/// The numbers in a word.
std::array<float, 2> as_float16(unsigned word) {
  return {__half2float(__ushort_as_half(word & 0xffffU)), __half2float(__ushort_as_half(word >> 16))};
}
std::array<float, 1> as_tf32(unsigned word) { return {std::bit_cast<float>(word & 0xffffe000U)}; }

/// The manual leaves the rounding open. Measurements of the hardware find that it truncates.
float toward_zero(double value) {
  const auto nearest = static_cast<float>(value);
  return std::abs(nearest) > std::abs(value) ? std::nextafter(nearest, 0.F) : nearest;
}

template <auto Numbers>
void multiply(float (&sums)[4], uint4 left, uint2 right) {
  const auto& all = gather(std::array{Numbers(left.x), Numbers(left.y), Numbers(left.z), Numbers(left.w),
                                      Numbers(right.x), Numbers(right.y)});
  for (unsigned at = 0; at < 4; ++at) {
    const unsigned column = 2 * place_in_group() + at % 2;
    double sum = sums[at];
    for (unsigned word = 0; word < 8; ++word) {
      const auto& a = all[4 * group_of_lane() + word % 4][word / 4 * 2 + at / 2];
      const auto& b = all[4 * column + word % 4][4 + word / 4];
      for (std::size_t number = 0; number < a.size(); ++number) sum += double{a[number]} * b[number];
    }
    sums[at] = toward_zero(sum);
  }
}

template <class Word>
uint4 load_rows(const uint4* row, const Word& word) {
  check_alignment(row);
  const auto& rows = gather(std::bit_cast<std::array<std::uint16_t, 8>>(*row));
  return {word(&rows[0]), word(&rows[8]), word(&rows[16]), word(&rows[24])};
}

auto& unfinished_copies() {
  static auto* const by_thread =
      new std::array<std::vector<std::pair<uint4*, uint4>>, emulation::most_threads>;
  return (*by_thread)[threadIdx.x];
}

}  // namespace

void mma_float16(float (&sums)[4], uint4 left, uint2 right) { multiply<as_float16>(sums, left, right); }
void mma_tf32(float (&sums)[4], uint4 left, uint2 right) { multiply<as_tf32>(sums, left, right); }

uint4 load_pieces(const uint4* row) {
  return load_rows(row, [](const auto* piece) {
    const auto& mine = piece[group_of_lane()];
    return mine[2 * place_in_group()] | unsigned{mine[2 * place_in_group() + 1]} << 16;
  });
}

uint4 load_transposed_pieces(const uint4* row) {
  return load_rows(row, [](const auto* piece) {
    const auto* const mine = piece + 2 * place_in_group();
    return mine[0][group_of_lane()] | unsigned{mine[1][group_of_lane()]} << 16;
  });
}

// The old contents go at once and the new come as late as they may. Between the two they are large numbers,
// since NaN would only send the work to another kernel.
void start_copy(uint4* to, const uint4* from) {
  check_alignment(to);
  check_alignment(from);
  std::memset(to, 0x55, sizeof *to);
  unfinished_copies().emplace_back(to, *from);
}

void finish_copies() {
  for (const auto& [to, chunk] : unfinished_copies()) *to = chunk;
  unfinished_copies().clear();
}

}  // namespace collectives::detail::kernels
