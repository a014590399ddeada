#include "generate/slow_model.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace collectives::test {
namespace {

void add_vector(SlowModel::Vector& sum, const SlowModel::Vector& term) {
  for (std::size_t at = 0; at < sum.size(); ++at) sum[at] += term[at];
}

}  // namespace

SlowModel::SlowModel(const TinyModel& shape)
    : shape_(shape), tensors_(write_tiny_model(folder_.path(), shape)) {}

const TinyTensor* SlowModel::find(const std::string& name) const {
  const auto found = std::ranges::find(tensors_, name, &TinyTensor::name);
  return found == tensors_.end() ? nullptr : &*found;
}

SlowModel::Vector SlowModel::linear(const std::string& name, const Vector& in) const {
  const TinyTensor& weight = *find(name + ".weight");
  const TinyTensor* bias = find(name + ".bias");
  Vector out(weight.shape[0]);
  for (std::size_t row = 0; row < out.size(); ++row) {
    if (bias != nullptr) out[row] = bias->values[row];
    for (std::size_t at = 0; at < in.size(); ++at) out[row] += weight.values[row * in.size() + at] * in[at];
  }
  return out;
}

SlowModel::Vector SlowModel::norm(const std::string& name, Vector in) const {
  const TinyTensor* const found = find(name + ".weight");
  if (found == nullptr) return in;
  const TinyTensor& scale = *found;
  const std::size_t size = scale.values.size();  // of the whole vector, or of a head
  for (std::size_t first = 0; first < in.size(); first += size) {
    const std::span part(&in[first], size);
    double mean_square = 0;
    for (const double value : part) mean_square += value * value / static_cast<double>(size);
    for (std::size_t at = 0; at < size; ++at) part[at] *= scale.values[at] / std::sqrt(mean_square + 1e-5);
  }
  return in;
}

SlowModel::Vector SlowModel::rotate(Vector heads, std::size_t position) const {
  const std::size_t half = shape_.head_size / 2;
  for (std::size_t pair = 0; pair < half; ++pair) {
    double frequency = std::pow(10000.0, -static_cast<double>(pair) / static_cast<double>(half));
    if (shape_.style == TinyModel::Style::llama) {
      // Pairs that turn at most once in the original 32 positions slow down 8 times, and those that turn 4
      // times or more not at all.
      const double kept = std::clamp((32 * frequency / (2 * std::numbers::pi) - 1) / 3, 0.0, 1.0);
      frequency *= kept + (1 - kept) / 8;
    }
    double gain = 1;
    if (shape_.style == TinyModel::Style::qwen3) {
      // With heads of 16, pair 2 is the first that turns less than once in the original 32 positions.
      frequency *= 1 - 0.75 * std::min(static_cast<double>(pair) / 2, 1.0);
      gain += 0.1 * std::log(4.0);
    }
    const double angle = static_cast<double>(position) * frequency;
    for (std::size_t at = pair; at < heads.size(); at += shape_.head_size) {
      const double x = gain * heads[at];
      const double y = gain * heads[at + half];
      heads[at] = x * std::cos(angle) - y * std::sin(angle);
      heads[at + half] = x * std::sin(angle) + y * std::cos(angle);
    }
  }
  return heads;
}

SlowModel::Vector SlowModel::attend(const Vector& query, const std::vector<Vector>& keys,
                                    const std::vector<Vector>& values) const {
  const std::size_t size = shape_.head_size;
  Vector out(query.size());
  for (std::size_t head = 0; head < shape_.heads; ++head) {
    const std::size_t own = head * size;
    const std::size_t shared = head / (shape_.heads / shape_.kv_heads) * size;
    double total = 0;
    for (std::size_t position = 0; position < keys.size(); ++position) {
      double score = 0;
      for (std::size_t at = 0; at < size; ++at) score += query[own + at] * keys[position][shared + at];
      const double weight = std::exp(score / std::sqrt(static_cast<double>(size)));
      total += weight;
      for (std::size_t at = 0; at < size; ++at) out[own + at] += weight * values[position][shared + at];
    }
    for (std::size_t at = 0; at < size; ++at) out[own + at] /= total;
  }
  return out;
}

std::vector<SlowModel::Vector> SlowModel::logits(const std::vector<std::int32_t>& tokens) const {
  std::vector<Vector> states;
  for (const std::int32_t token : tokens) {
    const float* row = &find("model.embed_tokens.weight")->values[token * shape_.hidden_size];
    states.emplace_back(row, row + shape_.hidden_size);
  }
  for (std::size_t layer = 0; layer < shape_.layers; ++layer) {
    const std::string prefix = "model.layers." + std::to_string(layer) + ".";
    std::vector<Vector> keys;
    std::vector<Vector> values;
    for (Vector& state : states) {
      const std::size_t position = keys.size();
      Vector in = norm(prefix + "input_layernorm", state);
      keys.push_back(
          rotate(norm(prefix + "self_attn.k_norm", linear(prefix + "self_attn.k_proj", in)), position));
      values.push_back(linear(prefix + "self_attn.v_proj", in));
      const Vector query =
          rotate(norm(prefix + "self_attn.q_norm", linear(prefix + "self_attn.q_proj", in)), position);
      add_vector(state, linear(prefix + "self_attn.o_proj", attend(query, keys, values)));

      in = norm(prefix + "post_attention_layernorm", state);
      const Vector gate = linear(prefix + "mlp.gate_proj", in);
      Vector up = linear(prefix + "mlp.up_proj", in);
      for (std::size_t at = 0; at < up.size(); ++at) up[at] *= gate[at] / (1 + std::exp(-gate[at]));
      add_vector(state, linear(prefix + "mlp.down_proj", up));
    }
  }
  for (Vector& state : states) {
    state = linear(shape_.tied_embeddings ? "model.embed_tokens" : "lm_head", norm("model.norm", state));
  }
  return states;
}

double SlowModel::error_of(const std::vector<std::int32_t>& prompt, const std::vector<std::int32_t>& added,
                           std::span<const float> found) const {
  constexpr double hopeless = std::numeric_limits<double>::infinity();
  if (added.empty() || found.size() < added.size() * shape_.vocabulary_size) return hopeless;
  std::vector<std::int32_t> all = prompt;
  all.insert(all.end(), added.begin(), added.end() - 1);
  const std::vector<Vector> rows = logits(all);
  double worst = 0;
  for (std::size_t at = 0; const Vector& row : std::span(rows).last(added.size())) {
    const double largest = std::max(std::ranges::max(row), -std::ranges::min(row));
    for (const double wanted : row) {
      const double error = std::abs(found[at++] - wanted) / largest;
      if (std::isnan(error)) return hopeless;
      worst = std::max(worst, error);
    }
  }
  return worst;
}

void SlowModel::spoil(const std::string& name) const {
  std::vector<TinyTensor> spoiled = tensors_;
  spoiled.at(find(name) - tensors_.data()).values.back() = NAN;
  write_safetensors(folder_ / "model.safetensors", spoiled, DataType::float32);
}

}  // namespace collectives::test
