// The allreduce that crosses the network in 8 bits.
#include <bit>
#include <cmath>

#include "testing/conformance/model.h"
#include "testing/conformance/numerics.h"

namespace collectives::test {
namespace {

/// Stretches of very different magnitudes, with zeros among them. It repeats, so that a long one is cheap.
constexpr std::size_t quantized_period = 1021;

std::vector<double> uneven_values(DataType type, int rank) {
  const Bytes random = random_values(type, quantized_period, rank);
  std::vector<double> values(quantized_period);
  for (std::size_t at = 0; at < values.size(); ++at)
    values[at] =
        at < 130 ? 0
                 : std::ldexp(element_at(type, random, at), static_cast<int>(at / 200 * 3 + rank) % 10 - 4);
  const Bytes rounded = to_elements(type, values);
  for (std::size_t at = 0; at < values.size(); ++at) values[at] = element_at(type, rounded, at);
  return values;
}

std::size_t check_quantized(Rank& self, DataType type, ReduceOp op, std::size_t count) {
  std::vector<double> exact(quantized_period);
  std::vector<double> peaks(quantized_period);
  for (int rank = 0; rank < self.size; ++rank) {
    const std::vector<double> values = uneven_values(type, rank);
    for (std::size_t at = 0; at < quantized_period; ++at) {
      double peak = 0;
      for (std::size_t near = at + quantized_period - 59; near <= at + quantized_period + 59; ++near)
        peak = std::max(peak, std::abs(values[near % quantized_period]));
      exact[at] += values[at];
      peaks[at] += peak;
    }
  }
  const Bytes period = to_elements(type, uneven_values(type, self.rank));
  Bytes input;
  while (input.size() < count * size_of(type)) input.insert(input.end(), period.begin(), period.end());
  input.resize(count * size_of(type));
  const Array data(self, type, input);
  CallOptions options = self.options;
  options.quantize = true;
  self.group.all_reduce(data.buffer(), op, options);

  const Bytes result = data.read();
  const auto roundings = static_cast<double>(1 + std::bit_width(static_cast<unsigned>(self.size - 1)));
  const double divisor = op == ReduceOp::avg ? self.size : 1;
  const double relative = (roundings / 250 + self.size * epsilon(type)) / divisor;
  std::size_t wrong = 0;
  for (std::size_t at = 0; at < count; at += count - at > 2 * quantized_period ? 7 : 1) {
    const double error = std::abs(element_at(type, result, at) - exact[at % quantized_period] / divisor);
    wrong += error <= relative * peaks[at % quantized_period] ? 0 : 1;
  }
  EXPECT_EQ(wrong, 0U) << to_string(op) << " of " << count << " " << to_string(type);
  return digest_of(result);
}

TEST_P(Numerics, QuantizedAllReduceKeepsItsBound) {
  on_every_rank([](Rank& self) {
    std::vector<std::size_t> digests;
    for (const DataType type : {DataType::float32, DataType::float16, DataType::bfloat16}) {
      for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg}) {
        for (const std::size_t count : {0, 61, 70'001})
          digests.push_back(check_quantized(self, type, op, count));
      }
    }
    digests.push_back(check_quantized(self, DataType::float32, ReduceOp::sum, 1'000'003));
    expect_same_on_every_rank(self, digests);
  });
}

}  // namespace
}  // namespace collectives::test
