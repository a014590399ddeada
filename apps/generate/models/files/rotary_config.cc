#include "models/files/rotary_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace collectives::detail {
namespace {

double positive_number(const JsonField& field) { return field.number(1e-6, 1e9); }

/// The length of the context before any scaling.
double original_length(const JsonField& root, const JsonField& rope, const ModelConfig& config) {
  constexpr std::string_view key = "original_max_position_embeddings";
  return static_cast<double>(dimension_or(root[key], dimension_or(rope[key], config.context_length)));
}

/// Rounds where PyTorch does, which divides a scalar by a tensor through the tensor's reciprocal.
void scale_as_llama3(const JsonField& root, const JsonField& rope, ModelConfig& config) {
  const auto factor = static_cast<float>(positive_number(rope["factor"]));
  const double low = positive_number(rope["low_freq_factor"]);
  const double high = positive_number(rope["high_freq_factor"]);
  if (high <= low) rope["high_freq_factor"].reject("it must exceed low_freq_factor, which is {}", low);
  const double length = original_length(root, rope, config);

  for (float& frequency : config.rotary_frequencies) {
    const float wavelength = 1 / frequency * static_cast<float>(2 * std::numbers::pi);
    if (wavelength > static_cast<float>(length / low)) {
      frequency /= factor;
    } else if (wavelength >= static_cast<float>(length / high)) {
      const float turns = 1 / wavelength * static_cast<float>(length);
      const float blend = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
      frequency = (1 - blend) * frequency / factor + blend * frequency;
    }
  }
}

double yarn_attention_factor(const JsonField& rope, double factor) {
  if (rope["attention_factor"]) return positive_number(rope["attention_factor"]);
  if (rope["mscale"].is_off() || rope["mscale_all_dim"].is_off()) return yarn_gain(factor);
  return yarn_gain(factor, positive_number(rope["mscale"])) /
         yarn_gain(factor, positive_number(rope["mscale_all_dim"]));
}

Yarn read_yarn(const JsonField& root, const JsonField& rope, double base, const ModelConfig& config) {
  const double length = original_length(root, rope, config);
  const double factor = rope["factor"].is(JsonKind::null)
                            ? static_cast<double>(config.context_length) / length
                            : positive_number(rope["factor"]);
  return {.base = base,
          .factor = factor,
          .original_length = length,
          .fast_turns = positive_number_or(rope["beta_fast"], Yarn().fast_turns),
          .slow_turns = positive_number_or(rope["beta_slow"], Yarn().slow_turns),
          // To transformers, null is false here.
          .truncates = rope["truncate"].boolean_or(rope["truncate"].missing()),
          .attention_factor = yarn_attention_factor(rope, factor)};
}

void require_whole_heads(const JsonField& holder) {
  const JsonField share = holder["partial_rotary_factor"];
  if (share && share.number() != 1) share.reject("only 1 is supported");
}

}  // namespace

double positive_number_or(const JsonField& field, double otherwise) {
  return field.is_off() ? otherwise : positive_number(field);
}

std::vector<float> rotary_frequencies(float base, std::size_t head_size) {
  std::vector<float> frequencies;
  for (std::size_t column = 0; column < head_size; column += 2) {
    const float exponent = static_cast<float>(column) / static_cast<float>(head_size);
    frequencies.push_back(1 / static_cast<float>(std::pow(double{base}, double{exponent})));
  }
  return frequencies;
}

double yarn_gain(double factor, double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0)); }

void apply_yarn(const Yarn& yarn, ModelConfig& config) {
  const double length = yarn.original_length;
  const auto head_size = static_cast<double>(config.head_size);
  const auto pair_that_turns = [&](double turns) {
    return head_size * std::log(length / (turns * 2 * std::numbers::pi)) / (2 * std::log(yarn.base));
  };
  double first = pair_that_turns(yarn.fast_turns);
  double last = pair_that_turns(yarn.slow_turns);
  if (yarn.truncates) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, head_size - 1);
  if (first == last) last += 0.001;

  for (double pair = 0; float& frequency : config.rotary_frequencies) {
    const double slowed = std::clamp((pair++ - first) / (last - first), 0.0, 1.0);
    frequency = static_cast<float>(frequency * (1 - slowed + slowed / yarn.factor));
  }
  config.rotary_scale = static_cast<float>(yarn.attention_factor);

  // Qwen's instructions for turning YaRN on leave max_position_embeddings as it was. A user who has
  // lowered it wants a short context.
  const auto stretched = static_cast<std::size_t>(std::min<double>(length * yarn.factor, largest_dimension));
  if (stretched > config.context_length && static_cast<double>(config.context_length) >= length) {
    config.context_length = stretched;
    config.context_source = "the context with YaRN";
  }
}

void read_rotary(const JsonField& root, ModelConfig& config) {
  // transformers 5 writes rope_parameters, with the base inside, but still lets rope_scaling replace it.
  const JsonField rope = root[root["rope_scaling"].is_off() ? "rope_parameters" : "rope_scaling"];
  const JsonField base_field = rope && rope["rope_theta"] ? rope["rope_theta"] : root["rope_theta"];
  if (!base_field && rope.key() == "rope_scaling" && root["rope_parameters"]) {
    rope.reject("rope_parameters is given too; put all in that one");
  }
  const auto base = static_cast<float>(base_field ? base_field.number(1, 1e30) : 10000);
  config.rotary_frequencies = rotary_frequencies(base, config.head_size);
  require_whole_heads(root);
  if (!rope) return;

  require_whole_heads(rope);
  const JsonField type_field = rope[rope["rope_type"] || !rope["type"] ? "rope_type" : "type"];
  const std::string type =
      type_field ? type_field.choice({"default", "linear", "llama3", "yarn"}) : "default";
  if (type == "llama3") {
    rope.allow_only({"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "low_freq_factor",
                     "high_freq_factor", "original_max_position_embeddings"});
    scale_as_llama3(root, rope, config);
  } else if (type == "yarn") {
    // "finetuned" matters only to dynamic YaRN.
    rope.allow_only({"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor",
                     "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow",
                     "mscale", "mscale_all_dim", "truncate", "finetuned"});
    if (base == 1) base_field.reject("YaRN needs one above 1");
    apply_yarn(read_yarn(root, rope, base, config), config);
  } else if (type == "linear") {
    rope.allow_only({"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"});
    const auto factor = static_cast<float>(positive_number(rope["factor"]));
    for (float& frequency : config.rotary_frequencies) frequency /= factor;
  } else {
    rope.allow_only({"rope_type", "type", "rope_theta", "partial_rotary_factor"});
  }
}

}  // namespace collectives::detail
