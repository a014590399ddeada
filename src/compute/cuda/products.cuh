// Products of float32 rows and weights. A few rows are multiplied here. Many go to cuBLAS, whose tensor cores
// want both sides in one 16-bit type: as the sum of two parts, or as one beside quantised weights.
#pragma once

#include <type_traits>

#include "compute/cuda/packed.cuh"

namespace collectives::detail::kernels {

/// Lifts the low part out of float16's subnormals. A high part under 2^15 leaves at most 2^3 for it.
inline constexpr float low_part_gain = 2048;

COLLECTIVES_KERNEL split_rows(Input in, int columns, Format format, int part_count, Rows<std::uint16_t> parts,
                              float* scales) {
  __shared__ float by_warp[block_threads / warp_size];
  const float* const row = row_of(in, blockIdx.x);
  float largest = 0;
#pragma unroll 8
  for (int column = thread_number(); column < columns; column += block_threads) {
    const float size = std::fabs(row[column]);
    if (size < INFINITY && size > largest) largest = size;
  }
  largest = across_block(largest, Largest(), by_warp);

  // The largest goes to the top of float16's range, or for bfloat16 to where no product can overflow.
  int shift =
      (format == Format::float16 ? 14 : -4) - (static_cast<int>(__float_as_uint(largest) >> 23) - 127);
  shift = shift < -126 ? -126 : (shift > 126 ? 126 : shift);
  if (thread_number() == 0) scales[blockIdx.x] = power_of_two(-shift);
#pragma unroll 4
  for (int column = thread_number(); column < static_cast<int>(parts.stride); column += block_threads) {
    const float value = column < columns ? __ldg(row + column) * power_of_two(shift) : 0;
    const std::uint16_t high = narrow(value, format);
    const float rest = std::fabs(value) < INFINITY ? value - widen(high, format) : 0;
    row_of(parts, blockIdx.x)[column] = high;
    if (part_count == 2) row_of(parts, gridDim.x + blockIdx.x)[column] = narrow(rest * low_part_gain, format);
  }
}

__device__ inline void finish_output(float product, const float* bias, bool accumulate, float* row,
                                     int column) {
  if (bias != nullptr) product += bias[column];
  row[column] = accumulate ? row[column] + product : product;
}

COLLECTIVES_KERNEL join_products(Input products, int part_count, const float* scales,
                                 const float* column_scales, const float* bias, bool accumulate, Output out,
                                 int columns) {
  for (int column = first_column(); column < columns; column += column_step()) {
    float product = row_of(products, blockIdx.x)[column];
    if (part_count == 2) {
      const float low = row_of(products, gridDim.x + blockIdx.x)[column];
      // Beside an infinite high part, the low one may be 0 x infinity.
      if (std::fabs(product) < INFINITY) product += low / low_part_gain;
    }
    if (column_scales != nullptr) product *= column_scales[column];
    if (scales != nullptr) product *= scales[blockIdx.x];
    finish_output(product, bias, accumulate, row_of(out, blockIdx.x), column);
  }
}

/// `input_group` weights as they are stored.
template <Format Stored>
struct WeightGroup {
  static constexpr int words = Stored == Format::float32 ? 2 : 1;
  /// Of a warp's loads, for each output.
  static constexpr int batch = 4 / words;

  uint4 bits[words];

  __device__ void load(const Table& weights, int output, int group) {
    const std::size_t at = (output * (weights.stride / input_group) + group) * words;
#pragma unroll
    for (int word = 0; word < words; ++word)
      bits[word] = __ldg(static_cast<const uint4*>(weights.data) + at + word);
  }
  __device__ float4 quad(const Table& /*weights*/, int /*group*/, int which) const {
    return quad_of<Stored>(bits[which % words], which);
  }
};

template <class Group, int MostRows, class Weights>
__device__ void add_products(Input in, const Weights& weights, const ProductShape& shape, int first_output,
                             float (&sums)[MostRows][outputs_per_warp]) {
  // Loads are issued in batches before any is used, since only those in flight hide the memory's latency.
  constexpr int batch = Group::batch;
  const int groups = shape.inputs / input_group;
  // Indices past an edge repeat the last one, so that no load needs a branch.
  for (int first = lane_number(); first < groups; first += batch * warp_size) {
    Group loaded[batch][outputs_per_warp];
#pragma unroll
    for (int step = 0; step < batch; ++step) {
#pragma unroll
      for (int output = 0; output < outputs_per_warp; ++output) {
        loaded[step][output].load(weights, within(first_output + output, shape.outputs),
                                  within(first + step * warp_size, groups));
      }
    }
#pragma unroll
    for (int step = 0; step < batch; ++step) {
      const int group = first + step * warp_size;
      float4 quads[outputs_per_warp][2];
#pragma unroll
      for (int at = 0; at < 2 * outputs_per_warp; ++at)
        quads[at / 2][at % 2] = loaded[step][at / 2].quad(weights, within(group, groups), at % 2);
#pragma unroll
      for (int row = 0; row < MostRows; ++row) {
        const float4* const x =
            reinterpret_cast<const float4*>(row_of(in, within(row, shape.rows))) + 2 * within(group, groups);
        const float4 front = __ldg(x);
        const float4 back = __ldg(x + 1);
#pragma unroll
        for (int output = 0; output < outputs_per_warp; ++output) {
          const float sum =
              add_dot(add_dot(sums[row][output], front, quads[output][0]), back, quads[output][1]);
          sums[row][output] = group < groups ? sum : sums[row][output];
        }
      }
    }
  }
}

template <int MostRows, class Weights>
__device__ void multiply_few(Input in, const Weights& weights, const float* bias, Output out,
                             const ProductShape& shape) {
  const int first_output = (static_cast<int>(blockIdx.x) * product_warps + warp_number()) * outputs_per_warp;
  if (first_output >= shape.outputs) return;
  float sums[MostRows][outputs_per_warp] = {};
  if constexpr (std::is_same_v<Weights, PackedTable>) {
    add_products<PackedGroup>(in, weights, shape, first_output, sums);
  } else if (weights.format == Format::bfloat16) {
    add_products<WeightGroup<Format::bfloat16>>(in, weights, shape, first_output, sums);
  } else if (weights.format == Format::float16) {
    add_products<WeightGroup<Format::float16>>(in, weights, shape, first_output, sums);
  } else {
    add_products<WeightGroup<Format::float32>>(in, weights, shape, first_output, sums);
  }
  // Each result goes to a lane of its own, so that they are all stored at once.
  float mine = 0;
#pragma unroll
  for (int result = 0; result < MostRows * outputs_per_warp; ++result) {
    const float sum = across_warp(sums[result / outputs_per_warp][result % outputs_per_warp], Sum());
    if (result == lane_number()) mine = sum;
  }
  const int row = lane_number() / outputs_per_warp;
  const int output = first_output + lane_number() % outputs_per_warp;
  if (row < shape.rows && output < shape.outputs)
    finish_output(mine, bias, shape.accumulate, row_of(out, row), output);
}

// Without bounds the compiler saves registers by issuing fewer loads at once, which took up to 1.9 times as
// long on an H100.
COLLECTIVES_KERNEL COLLECTIVES_LAUNCH_BOUNDS(product_warps* warp_size, 3)
    multiply_1(Input in, Table weights, const float* bias, Output out, ProductShape shape) {
  multiply_few<1>(in, weights, bias, out, shape);
}
COLLECTIVES_KERNEL COLLECTIVES_LAUNCH_BOUNDS(product_warps* warp_size, 3)
    multiply_2(Input in, Table weights, const float* bias, Output out, ProductShape shape) {
  multiply_few<2>(in, weights, bias, out, shape);
}
COLLECTIVES_KERNEL COLLECTIVES_LAUNCH_BOUNDS(product_warps* warp_size, 3)
    multiply_4(Input in, Table weights, const float* bias, Output out, ProductShape shape) {
  multiply_few<4>(in, weights, bias, out, shape);
}
COLLECTIVES_KERNEL COLLECTIVES_LAUNCH_BOUNDS(product_warps* warp_size, 3)
    multiply_packed_1(Input in, PackedTable weights, const float* bias, Output out, ProductShape shape) {
  multiply_few<1>(in, weights, bias, out, shape);
}
COLLECTIVES_KERNEL COLLECTIVES_LAUNCH_BOUNDS(product_warps* warp_size, 3)
    multiply_packed_2(Input in, PackedTable weights, const float* bias, Output out, ProductShape shape) {
  multiply_few<2>(in, weights, bias, out, shape);
}
COLLECTIVES_KERNEL COLLECTIVES_LAUNCH_BOUNDS(product_warps* warp_size, 3)
    multiply_packed_4(Input in, PackedTable weights, const float* bias, Output out, ProductShape shape) {
  multiply_few<4>(in, weights, bias, out, shape);
}

}  // namespace collectives::detail::kernels
