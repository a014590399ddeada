// Operands for the tests, on any device, and slow float64 versions of the operations.
#pragma once

#include <collectives/compute.h>

#include <functional>
#include <map>
#include <optional>
#include <random>
#include <string_view>
#include <vector>

namespace collectives::compute::test {

using Floats = std::vector<float>;
using Indices = std::vector<std::int32_t>;
using Random = std::mt19937;

inline constexpr DataType weight_types[] = {DataType::float32, DataType::float16, DataType::bfloat16};
inline constexpr Quantization quantizations[] = {Quantization::q4_0, Quantization::q4_1, Quantization::q5_0,
                                                 Quantization::q5_1, Quantization::q8_0, Quantization::q4_k,
                                                 Quantization::q5_k, Quantization::q6_k};

/// From `least` to `most`.
std::size_t pick(Random& random, std::size_t least, std::size_t most);
/// From -limit to limit.
Floats random_floats(Random& random, std::size_t count, float limit = 1);

/// Values rounded to a weight type: as stored, and as float32.
struct Rounded {
  Rounded(Floats given, DataType stored_type);
  ConstBuffer stored(std::size_t first, std::size_t count) const;
  ConstBuffer stored() const { return stored(0, values.size()); }

  Floats values;
  DataType type;
  std::vector<std::uint16_t> bits;
};

/// Random blocks with small scales, and the weights that they stand for.
struct Quantized {
  /// With `byte`, that is all the rest of each block.
  Quantized(Random& random, std::size_t count, Quantization stored_format,
            std::optional<std::uint8_t> byte = {});

  Floats values;
  Quantization format;
  std::vector<std::uint8_t> blocks;
};

Tensor upload(ComputeDevice& device, ConstBuffer data);
Weights upload_weights(ComputeDevice& device, const Rounded& rounded, std::size_t inputs);
Weights upload_weights(ComputeDevice& device, const Quantized& quantized, std::size_t inputs);

/// A matrix with NaN before it, after it and between its rows. Those spoil any result that depends on them,
/// and read() fails the test if one was overwritten.
class Guarded {
 public:
  /// Without `values` the matrix is NaN too. With no `gap` its rows are adjacent, and aligned to 256 bytes.
  Guarded(ComputeDevice& device, std::size_t rows, std::size_t columns, std::size_t gap,
          const Floats& values = {});

  Floats read() const;

  Matrix view;

 private:
  ComputeDevice& device_;
  Tensor memory_;
  std::size_t offset_;
};

/// A right answer, and how far rounding may take a float32 result from it.
struct Expected {
  double value;
  double slack;
};
using Answers = std::vector<Expected>;

void expect_near(const Floats& got, const Answers& expected);
void expect_same_bits(const Floats& got, const Floats& expected);
/// Expects invalid_argument, with `text` in its message.
void expect_refused(std::string_view text, const std::function<void()>& call);

/// `bias` and `before` may be empty. `input_error` is relative.
Answers slow_multiply(const Floats& in, const Floats& weights, std::size_t inputs, const Floats& bias,
                      const Floats& before, double input_error);
Answers slow_rms_norm(const Floats& in, const Floats& scale, float epsilon);
Answers slow_rotate(const Floats& heads, const Indices& positions, const Floats& frequencies, float scale);
Answers slow_gated_activation(const Floats& gate, const Floats& up);

class SlowCache {
 public:
  /// `input_error` is relative, in each query and each weight.
  explicit SlowCache(const KvCacheShape& shape, double input_error = 0)
      : shape_(shape), input_error_(input_error) {}

  Answers attend(const Floats& queries, const Floats& keys, const Floats& values, const Indices& sequences,
                 const Indices& positions);

 private:
  KvCacheShape shape_;
  double input_error_;
  std::map<std::int32_t, Floats> keys_;  // by sequence, as [position][head][dimension]
  std::map<std::int32_t, Floats> values_;
};

/// A transformer of one layer that uses every operation, with room for `sequences` of `capacity` tokens. The
/// same seed gives the same weights.
class TinyNetwork {
 public:
  static constexpr std::size_t vocabulary = 75;
  static constexpr std::size_t sequences = 3;

  TinyNetwork(ComputeDevice& device, DataType type, std::size_t capacity);

  void load(const Indices& tokens, const Indices& of_sequences, const Indices& positions);
  /// Only issues operations, so it may be recorded.
  void step();
  Floats logits() const;

 private:
  ComputeDevice& device_;
  std::size_t rows_ = 0;
  Tensor table_, scale_, frequencies_, tokens_, sequences_, positions_, best_;
  Tensor state_, normed_, qkv_, attended_, gate_up_, logits_;
  Weights to_qkv_, to_state_, to_gate_up_, down_, to_logits_;
  KvCache cache_;
};

}  // namespace collectives::compute::test
