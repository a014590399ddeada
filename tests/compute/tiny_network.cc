#include "compute/operands.h"

namespace collectives::compute::test {
namespace {

constexpr std::size_t tiny_hidden = 72;
constexpr std::size_t tiny_mlp = 100;
constexpr std::size_t tiny_head = 12;
constexpr std::size_t tiny_kv = 2 * tiny_head;

Buffer front_of(const Tensor& tensor, std::size_t count) {
  return {tensor.data.data(), count, tensor.data.type(), tensor.data.device()};
}

}  // namespace

TinyNetwork::TinyNetwork(ComputeDevice& device, DataType type, std::size_t capacity) : device_(device) {
  Random random(7);
  const auto weights = [&](std::size_t outputs, std::size_t inputs) {
    return upload_weights(device, Rounded(random_floats(random, outputs * inputs, 0.3F), type), inputs);
  };
  const auto room = [&](std::size_t columns, DataType of = DataType::float32) {
    return device.allocate({static_cast<std::int64_t>(capacity * columns)}, of);
  };
  table_ = upload(device, Rounded(random_floats(random, vocabulary * tiny_hidden), type).stored());
  scale_ = upload(device, random_floats(random, tiny_hidden));
  frequencies_ = upload(device, random_floats(random, tiny_head / 2));
  for (Tensor* indices : {&tokens_, &sequences_, &positions_, &best_}) *indices = room(1, DataType::int32);
  for (Tensor* matrix : {&state_, &normed_, &attended_}) *matrix = room(tiny_hidden);
  qkv_ = room(tiny_hidden + 2 * tiny_kv);
  gate_up_ = room(2 * tiny_mlp);
  logits_ = room(vocabulary);
  to_qkv_ = weights(tiny_hidden + 2 * tiny_kv, tiny_hidden);
  to_state_ = weights(tiny_hidden, tiny_hidden);
  to_gate_up_ = weights(2 * tiny_mlp, tiny_hidden);
  down_ = weights(tiny_hidden, tiny_mlp);
  to_logits_ = weights(vocabulary, tiny_hidden);
  cache_ = device.make_kv_cache({sequences, capacity, tiny_kv / tiny_head, tiny_head});
}

void TinyNetwork::load(const Indices& tokens, const Indices& of_sequences, const Indices& positions) {
  rows_ = tokens.size();
  device_.copy(tokens, front_of(tokens_, rows_));
  device_.copy(of_sequences, front_of(sequences_, rows_));
  device_.copy(positions, front_of(positions_, rows_));
}

void TinyNetwork::step() {
  const Matrix state(state_.data, rows_, tiny_hidden);
  const Matrix normed(normed_.data, rows_, tiny_hidden);
  const Matrix qkv(qkv_.data, rows_, to_qkv_.outputs());
  const Matrix attended(attended_.data, rows_, tiny_hidden);
  const Matrix gate_up(gate_up_.data, rows_, 2 * tiny_mlp);
  const Matrix gate = gate_up.column_range(0, tiny_mlp);
  const Matrix scores(logits_.data, rows_, vocabulary);
  device_.embed(table_.data, front_of(tokens_, rows_), state);
  device_.rms_norm(state, scale_.data, 1e-5F, normed);
  device_.multiply(normed, to_qkv_, qkv);
  device_.rotate(qkv.column_range(0, tiny_hidden + tiny_kv), front_of(positions_, rows_), frequencies_.data);
  device_.attend(qkv.column_range(0, tiny_hidden), qkv.column_range(tiny_hidden, tiny_kv),
                 qkv.column_range(tiny_hidden + tiny_kv, tiny_kv), front_of(sequences_, rows_),
                 front_of(positions_, rows_), cache_, attended);
  device_.multiply(attended, to_state_, state, {.bias = scale_.data, .accumulate = true});
  device_.multiply(state, to_gate_up_, gate_up);
  device_.gated_activation(gate, gate_up.column_range(tiny_mlp, tiny_mlp), gate);
  device_.multiply(gate, down_, state, {.accumulate = true});
  device_.multiply(state, to_logits_, scores);
  device_.arg_max(scores, front_of(best_, rows_));
}

Floats TinyNetwork::logits() const {
  Floats values(rows_ * vocabulary);
  device_.synchronize();
  device_.copy(front_of(logits_, values.size()), values);
  return values;
}

}  // namespace collectives::compute::test
