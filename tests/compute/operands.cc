#include "compute/operands.h"

#include <collectives/error.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "compute/block_formats.h"

namespace collectives::compute::test {
namespace {

constexpr std::uint32_t guard_bits = 0x7FC0BAD5;
constexpr std::size_t guard_count = 64;
constexpr double unit = 0x1p-24;

}  // namespace

std::size_t pick(Random& random, std::size_t least, std::size_t most) {
  return least + random() % (most - least + 1);
}

Floats random_floats(Random& random, std::size_t count, float limit) {
  Floats values(count);
  for (float& value : values) value = limit * (static_cast<float>(random()) * 0x1p-31F - 1);
  return values;
}

Rounded::Rounded(Floats given, DataType stored_type) : values(std::move(given)), type(stored_type) {
  if (type == DataType::float32) return;
  for (float& value : values) {
    const bool half = type == DataType::float16;
    bits.push_back(half ? Float16(value).bits : BFloat16(value).bits);
    value = half ? static_cast<float>(Float16(value)) : static_cast<float>(BFloat16(value));
  }
}

ConstBuffer Rounded::stored(std::size_t first, std::size_t count) const {
  if (type == DataType::float32) return {values.data() + first, count, type};
  return {bits.data() + first, count, type};
}

Quantized::Quantized(Random& random, std::size_t count, Quantization stored_format,
                     std::optional<std::uint8_t> byte)
    : values(count), format(stored_format) {
  const detail::BlockFormat& layout = detail::block_format(format);
  blocks.resize(count / layout.weights() * layout.bytes);
  for (std::uint8_t& next : blocks) next = byte.value_or(random());
  for (std::size_t start = 0; start < blocks.size(); start += layout.bytes) {
    const Floats drawn = random_floats(random, 2, 0.01F);
    const Float16 scales[] = {Float16(drawn[0]), Float16(drawn[1])};
    std::memcpy(&blocks[format == Quantization::q6_k ? start + layout.bytes - 2 : start], scales,
                layout.has_minimum() ? 4 : 2);
  }
  dequantize(format, blocks, values);
}

Tensor upload(ComputeDevice& device, ConstBuffer data) {
  Tensor tensor = device.allocate({static_cast<std::int64_t>(data.count())}, data.type());
  device.copy(data, tensor.data);
  return tensor;
}

Weights upload_weights(ComputeDevice& device, const Rounded& rounded, std::size_t inputs) {
  Weights weights = device.make_weights(rounded.values.size() / inputs, inputs, rounded.type);
  device.write_rows(weights, 0, rounded.stored());
  return weights;
}

Weights upload_weights(ComputeDevice& device, const Quantized& quantized, std::size_t inputs) {
  Weights weights = device.make_weights(quantized.values.size() / inputs, inputs, quantized.format);
  device.write_rows(weights, 0, quantized.blocks);
  return weights;
}

Guarded::Guarded(ComputeDevice& device, std::size_t rows, std::size_t columns, std::size_t gap,
                 const Floats& values)
    : device_(device), offset_(guard_count + gap) {
  const std::size_t stride = columns + gap;
  Floats whole(offset_ + rows * stride + guard_count, std::bit_cast<float>(guard_bits));
  for (std::size_t at = 0; at < values.size(); ++at)
    whole[offset_ + at / columns * stride + at % columns] = values[at];
  memory_ = upload(device, whole);
  const Buffer inner(static_cast<float*>(memory_.data.data()) + offset_, rows * stride, DataType::float32,
                     device.device());
  view = Matrix(inner, rows, stride).column_range(0, columns);
}

Floats Guarded::read() const {
  device_.synchronize();
  Floats whole(memory_.data.count());
  device_.copy(memory_.data, whole);
  Floats values;
  std::size_t overwritten = 0;
  for (std::size_t at = 0; at < whole.size(); ++at) {
    const std::size_t inner = at - offset_;
    if (at >= offset_ && inner / view.stride() < view.rows() && inner % view.stride() < view.columns()) {
      values.push_back(whole[at]);
    } else if (std::bit_cast<std::uint32_t>(whole[at]) != guard_bits) {
      ++overwritten;
    }
  }
  EXPECT_EQ(overwritten, 0U) << "elements outside the matrix were written";
  return values;
}

void expect_near(const Floats& got, const Answers& expected) {
  ASSERT_EQ(got.size(), expected.size());
  for (std::size_t at = 0; at < got.size(); ++at) {
    ASSERT_NEAR(got[at], expected[at].value, expected[at].slack) << "at element " << at;
  }
}

void expect_same_bits(const Floats& got, const Floats& expected) {
  ASSERT_EQ(got.size(), expected.size());
  for (std::size_t at = 0; at < got.size(); ++at) {
    ASSERT_EQ(std::bit_cast<std::uint32_t>(got[at]), std::bit_cast<std::uint32_t>(expected[at]))
        << "element " << at << " is " << got[at] << ", not " << expected[at];
  }
}

void expect_refused(std::string_view text, const std::function<void()>& call) {
  try {
    call();
    ADD_FAILURE() << "no error about: " << text;
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::invalid_argument) << error.what();
    EXPECT_NE(std::string_view(error.what()).find(text), std::string_view::npos)
        << error.what() << "\ndoes not say: " << text;
  }
}

// The slack of a sum is some units of rounding times the sum of its terms' magnitudes. It is far below what
// rounding an operand to 16 bits, or to TF32, would cost.

Answers slow_multiply(const Floats& in, const Floats& weights, std::size_t inputs, const Floats& bias,
                      const Floats& before, double input_error) {
  Answers answers;
  for (std::size_t row = 0; row < in.size() / inputs; ++row) {
    for (std::size_t output = 0; output < weights.size() / inputs; ++output) {
      const double offset = bias.empty() ? 0 : bias[output];
      const double old = before.empty() ? 0 : before[answers.size()];
      double sum = offset + old;
      double magnitude = std::abs(offset) + std::abs(old);
      const float* const left = &in[row * inputs];
      const float* const right = &weights[output * inputs];
      for (std::size_t at = 0; at < inputs; ++at) {
        const double term = double{left[at]} * right[at];
        sum += term;
        magnitude += std::abs(term);
      }
      answers.push_back({sum, (16 * unit + input_error) * magnitude});
    }
  }
  return answers;
}

Answers slow_rms_norm(const Floats& in, const Floats& scale, float epsilon) {
  Answers answers;
  const auto columns = static_cast<double>(scale.size());
  for (std::size_t start = 0; start < in.size(); start += scale.size()) {
    double squares = 0;
    for (std::size_t at = 0; at < scale.size(); ++at) squares += double{in[start + at]} * in[start + at];
    for (std::size_t at = 0; at < scale.size(); ++at) {
      const double value = in[start + at] / std::sqrt(squares / columns + epsilon) * scale[at];
      answers.push_back({value, (16 + std::sqrt(columns)) * unit * std::abs(value)});
    }
  }
  return answers;
}

Answers slow_rotate(const Floats& heads, const Indices& positions, const Floats& frequencies, float scale) {
  Answers answers(heads.size());
  const std::size_t pairs = frequencies.size();
  for (std::size_t start = 0; start < heads.size(); start += 2 * pairs) {
    const auto position = static_cast<float>(positions[start / (heads.size() / positions.size())]);
    for (std::size_t at = 0; at < pairs; ++at) {
      const double angle = position * frequencies[at];
      const double x = double{scale} * heads[start + at];
      const double y = double{scale} * heads[start + pairs + at];
      const double slack = 8 * unit * (std::abs(x) + std::abs(y));
      answers[start + at] = {x * std::cos(angle) - y * std::sin(angle), slack};
      answers[start + pairs + at] = {x * std::sin(angle) + y * std::cos(angle), slack};
    }
  }
  return answers;
}

Answers slow_gated_activation(const Floats& gate, const Floats& up) {
  Answers answers;
  for (std::size_t at = 0; at < gate.size(); ++at) {
    const double value = gate[at] / (1 + std::exp(-double{gate[at]})) * up[at];
    answers.push_back({value, 16 * unit * std::abs(value) + 1e-34});
  }
  return answers;
}

Answers SlowCache::attend(const Floats& queries, const Floats& keys, const Floats& values,
                          const Indices& sequences, const Indices& positions) {
  const std::size_t size = shape_.head_size;
  const std::size_t width = shape_.kv_heads * size;
  const std::size_t columns = queries.size() / sequences.size();
  for (std::size_t row = 0; row < sequences.size(); ++row) {
    for (auto [from, to] : {std::pair(&keys, &keys_[sequences[row]]), {&values, &values_[sequences[row]]}}) {
      to->resize(shape_.capacity * width);
      const Rounded stored({from->data() + row * width, from->data() + (row + 1) * width}, shape_.type);
      std::ranges::copy(stored.values, to->data() + positions[row] * width);
    }
  }
  Answers answers;
  for (std::size_t start = 0; start < queries.size(); start += size) {
    const std::size_t row = start / columns;
    const std::size_t head = start % columns / size / (columns / width);
    const float* const head_keys = keys_[sequences[row]].data() + head * size;
    const float* const head_values = values_[sequences[row]].data() + head * size;
    std::vector<double> weights(positions[row] + 1);
    double score_magnitude = 0;
    for (std::size_t position = 0; position < weights.size(); ++position) {
      double magnitude = 0;
      for (std::size_t at = 0; at < size; ++at) {
        const double term = queries[start + at] / std::sqrt(size) * head_keys[position * width + at];
        weights[position] += term;
        magnitude += std::abs(term);
      }
      score_magnitude = std::max(score_magnitude, magnitude);
    }
    const double largest = std::ranges::max(weights);
    double total = 0;
    for (double& weight : weights) total += weight = std::exp(weight - largest);
    for (std::size_t at = 0; at < size; ++at) {
      double sum = 0;
      double magnitude = 0;
      for (std::size_t position = 0; position < weights.size(); ++position) {
        const double term = weights[position] / total * head_values[position * width + at];
        sum += term;
        magnitude += std::abs(term);
      }
      const double error = (32 + 8 * score_magnitude) * unit + (1 + 2 * score_magnitude) * input_error_;
      answers.push_back({sum, error * magnitude});
    }
  }
  return answers;
}

}  // namespace collectives::compute::test
