// Products with quantised weights. check_quantized.py compares the formats themselves with gguf's.
#include <algorithm>
#include <cmath>
#include <limits>

#include "compute/operands.h"
#include "compute/suite.h"

namespace collectives::compute::test {
namespace {

/// Activations that lose nothing by being rounded to 8 bits, with another scale in each run of 32.
Floats exact_activations(Random& random, std::size_t count) {
  Floats values(count);
  for (std::size_t first = 0; first < count; first += 32) {
    const float scale =
        std::ldexp(pick(random, 0, 1) == 0 ? 1.F : -1.F, -static_cast<int>(pick(random, 5, 8)));
    for (std::size_t at = 0; at < 32; ++at)
      values[first + at] = scale * (static_cast<float>(pick(random, 0, 254)) - 127);
    values[first + pick(random, 0, 31)] = scale * 127;
  }
  return values;
}

Answers exact_product(const Floats& x, const Floats& weights, std::size_t inputs, const Floats& bias = {},
                      const Floats& before = {}) {
  return slow_multiply(x, weights, inputs, bias, before, ComputeSuite::GetParam().quantized_weight_error);
}

Floats product_of(ComputeDevice& device, const Weights& weights, const Floats& x) {
  const std::size_t rows = x.size() / weights.inputs();
  const Guarded in(device, rows, weights.inputs(), 1, x);
  const Guarded out(device, rows, weights.outputs(), 0, Floats(rows * weights.outputs()));
  device.multiply(in.view, weights, out.view);
  return out.read();
}

void check_quantized_product(ComputeDevice& device, Random& random, Quantization format, std::size_t rows,
                             std::size_t outputs, std::size_t inputs) {
  SCOPED_TRACE(::testing::Message() << to_string(format) << " " << rows << " " << outputs << " " << inputs);
  const Quantized stored(random, outputs * inputs, format);
  const Floats x = exact_activations(random, rows * inputs);
  const Floats bias = random_floats(random, pick(random, 0, 1) * outputs);
  const Floats before = random_floats(random, pick(random, 0, 1) * rows * outputs);
  const Weights weights = upload_weights(device, stored, inputs);
  const Tensor offsets = upload(device, bias);
  const Guarded in(device, rows, inputs, pick(random, 0, 3), x);
  const Guarded out(device, rows, outputs, pick(random, 0, 3), before);
  device.multiply(in.view, weights, out.view, {.bias = offsets.data, .accumulate = !before.empty()});
  expect_near(out.read(), exact_product(x, stored.values, inputs, bias, before));
  expect_same_bits(in.read(), x);
}

TEST_P(ComputeSuite, MultipliesQuantizedWeights) {
  Random random(40);
  for (const Quantization format : quantizations) {
    const std::size_t block = block_size(format).weights;
    for (const std::size_t rows : {1, 2, 4, 7, 13}) {
      check_quantized_product(device(), random, format, rows, pick(random, 1, 70),
                              block * pick(random, 1, 512 / block));
    }
    check_quantized_product(device(), random, format, 101, 3, block);
    if (GetParam().large) check_quantized_product(device(), random, format, 5, 200, 2304);
  }
}

TEST_P(ComputeSuite, QuantizedProductsRoundActivationsByAtMostHalfAStep) {
  Random random(41);
  constexpr std::size_t inputs = 256;
  for (const Quantization format : quantizations) {
    SCOPED_TRACE(to_string(format));
    const Quantized stored(random, 9 * inputs, format);
    // One value to be rounded in each row, so that errors cannot cancel.
    Floats x(6 * inputs);
    for (std::size_t row = 0; row < 6; ++row) {
      x[row * inputs + row * 32] = 127;
      x[row * inputs + row * 33 + 1] = random_floats(random, 1, 127)[0];
    }
    Answers answers = exact_product(x, stored.values, inputs);
    for (std::size_t at = 0; at < answers.size(); ++at)
      answers[at].slack += 0.501 * std::abs(stored.values[at % 9 * inputs + at / 9 * 33 + 1]);
    expect_near(product_of(device(), upload_weights(device(), stored, inputs), x), answers);
  }
}

/// Sums of 16 bits would overflow first here.
TEST_P(ComputeSuite, QuantizedProductsTakeTheLargestCodes) {
  constexpr std::size_t inputs = 256;
  for (const Quantization format : quantizations) {
    for (const std::uint8_t byte : {0x00, 0x7F, 0x80, 0xFF}) {
      SCOPED_TRACE(::testing::Message() << to_string(format) << " " << int{byte});
      Random random(42);
      const Quantized stored(random, inputs, format, byte);
      Floats x(5 * inputs, -127);
      std::fill_n(x.begin(), inputs, 127);
      expect_near(product_of(device(), upload_weights(device(), stored, inputs), x),
                  exact_product(x, stored.values, inputs));
    }
  }
}

TEST_P(ComputeSuite, AnActivationThatIsNotFiniteSpoilsJustItsRowOfAQuantizedProduct) {
  Random random(43);
  constexpr std::size_t inputs = 256;
  for (const Quantization format : quantizations) {
    SCOPED_TRACE(to_string(format));
    Floats x(5 * inputs, 1e-42F);
    std::fill_n(x.begin(), inputs, 0);
    x[2 * inputs + 77] = std::numeric_limits<float>::quiet_NaN();
    x[4 * inputs + 1] = -std::numeric_limits<float>::infinity();
    const Weights weights = upload_weights(device(), Quantized(random, inputs, format), inputs);
    const Floats got = product_of(device(), weights, x);
    expect_near({got[0], got[1], got[3]}, {{0, 0}, {0, 1e-35}, {0, 1e-35}});
    EXPECT_TRUE(std::isnan(got[2]) && !std::isfinite(got[4]));
  }
}

TEST_P(ComputeSuite, QuantizedWeightsStartAsZerosAndAreWrittenInAnyPieces) {
  Random random(44);
  constexpr std::size_t outputs = 70;
  constexpr std::size_t inputs = 256;
  for (const Quantization format : quantizations) {
    const Weights weights = device().make_weights(outputs, inputs, format);
    EXPECT_TRUE(weights.type() == DataType::uint8 && weights.quantization() == format);
    Floats held(outputs * inputs);
    for (int piece = 0; piece < 3; ++piece) {
      const std::size_t first = pick(random, 1, outputs - 1);
      const Quantized rows(random, pick(random, 1, outputs - first) * inputs, format);
      device().write_rows(weights, first, rows.blocks);
      std::ranges::copy(rows.values, &held[first * inputs]);
    }
    const Floats x = exact_activations(random, inputs);
    expect_near(product_of(device(), weights, x), exact_product(x, held, inputs));
  }
}

}  // namespace
}  // namespace collectives::compute::test
