// Quantised weights, where a GPU promises more than the shared suite asks.
#include <cstring>

#include "compute/cuda/engine_test.h"
#include "compute/cuda/packing.h"

namespace collectives::compute::test {
namespace {

Floats product(ComputeDevice& device, const Weights& weights, const Floats& x) {
  const std::size_t rows = x.size() / weights.inputs();
  const Guarded in(device, rows, weights.inputs(), 4, x);
  const Guarded out(device, rows, weights.outputs(), 1);
  device.multiply(in.view, weights, out.view);
  return out.read();
}

TEST_P(CudaEngine, QuantizedWeightsTakeLittleMoreThanTheirBlocks) {
  for (const Quantization format : quantizations) {
    const BlockSize block = block_size(format);
    for (const std::size_t inputs : {256, 768, 4096}) {
      const std::size_t bytes = inputs / block.weights * block.bytes;
      EXPECT_LE(detail::packed_layout(format, inputs).stride, bytes * 103 / 100 + 4) << to_string(format);
    }
  }
}

TEST_P(CudaEngine, AFewRowsOfAQuantizedProductRoundNothing) {
  for (const Quantization format : quantizations) {
    for (const std::size_t rows : {1, 2, 3, 5, 8}) {
      SCOPED_TRACE(testing::Message() << to_string(format) << " " << rows);
      // A warp takes 1,024 inputs at a time.
      const std::size_t inputs = (rows == 2 ? 1024 : 0) + block_size(format).weights * pick(random_, 1, 3);
      const Quantized stored(random_, pick(random_, 1, 19) * inputs, format);
      const Floats x = random_floats(random_, rows * inputs);
      expect_near(product(device(), upload_weights(device(), stored, inputs), x),
                  slow_multiply(x, stored.values, inputs, {}, {}, 0));
    }
  }
}

TEST_P(CudaEngine, QuantizedProductsKeepOperandsFarOutsideTheRangeOfFloat16) {
  constexpr std::size_t inputs = 256;
  Floats x;
  for (const float limit : {1e-30F, 1e-7F, 0.F, 1.F, 1.F, 1.F, 1.F, 7e4F, 1e25F})
    std::ranges::copy(random_floats(random_, inputs, limit), std::back_inserter(x));
  for (const Quantization format : {Quantization::q8_0, Quantization::q5_k, Quantization::q6_k}) {
    SCOPED_TRACE(to_string(format));
    Quantized stored(random_, 3 * inputs, format);
    const std::size_t row_bytes = stored.blocks.size() / 3;
    const std::size_t block_bytes = block_size(format).bytes;
    // The first row gets the largest scales and the second the smallest.
    for (std::size_t start = 0; start < 2 * row_bytes; start += block_bytes) {
      const Float16 scale(start < row_bytes ? -65504 : 0x1p-24F);
      std::memcpy(&stored.blocks[start + (format == Quantization::q6_k ? block_bytes - 2 : 0)], &scale, 2);
    }
    dequantize(format, stored.blocks, stored.values);
    expect_near(product(device(), upload_weights(device(), stored, inputs), x),
                slow_multiply(x, stored.values, inputs, {}, {}, 2 * float16_error));
  }
}

TEST_P(CudaEngine, UnpacksInSlabsWhatExceedsTheWorkspace) {
  // A slab holds four such outputs, and the rest of the workspace 11 rows.
  constexpr std::size_t inputs = (1 << 21) + 32;
  constexpr std::size_t outputs = 5;
  const std::size_t rows = GetParam().large ? 13 : 1;
  const Quantized ends(random_, outputs * 32, Quantization::q4_0);
  const Weights weights = device().make_weights(outputs, inputs, Quantization::q4_0);
  std::vector<std::uint8_t> blocks(inputs / 32 * 18);
  for (std::size_t output = outputs - 2; output < outputs; ++output) {
    std::memcpy(&blocks[blocks.size() - 18], &ends.blocks[output * 18], 18);
    device().write_rows(weights, output, blocks);
  }
  Floats held = ends.values;
  std::fill_n(held.begin(), (outputs - 2) * 32, 0);

  // Rows that are not aligned go to cuBLAS, however few they are.
  const Tensor memory = device().allocate({static_cast<std::int64_t>(rows), inputs + 1});
  const Matrix in = Matrix(memory.data, rows, inputs + 1).column_range(1, inputs);
  const Floats x = random_floats(random_, rows * 32);
  for (std::size_t row = 0; row < rows; ++row) {
    device().copy({&x[row * 32], 32, DataType::float32},
                  {in.data() + row * in.stride() + inputs - 32, 32, DataType::float32, device().device()});
  }
  const Floats bias = random_floats(random_, outputs);
  const Floats before = random_floats(random_, rows * outputs);
  const Tensor offsets = upload(device(), bias);
  const Guarded out(device(), rows, outputs, 2, before);
  device().multiply(in, weights, out.view, {.bias = offsets.data, .accumulate = true});
  expect_near(out.read(), slow_multiply(x, held, 32, bias, before, 2 * float16_error));
}

}  // namespace
}  // namespace collectives::compute::test
