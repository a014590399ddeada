// Rotary positions, and the ways of scaling them to a longer context.
#pragma once

#include "models/files/json_file.h"
#include "models/files/model_config.h"

namespace collectives::detail {

/// Without any scaling.
std::vector<float> rotary_frequencies(float base, std::size_t head_size);

/// Pairs that turn `fast_turns` times or more in the original context keep their frequency, those that turn
/// `slow_turns` times or less are slowed by the factor, and those between are blended.
struct Yarn {
  double base = 0;  ///< Above 1.
  double factor = 1;
  double original_length = 0;
  double fast_turns = 32;
  double slow_turns = 1;
  /// Whether the blend starts and ends at whole pairs.
  bool truncates = true;
  double attention_factor = 1;
};
/// The attention factor of a model that states none.
double yarn_gain(double factor, double weight = 1);
/// Changes the frequencies and the scale, and may lengthen the context.
void apply_yarn(const Yarn& yarn, ModelConfig& config);

/// `otherwise` stands in for a setting that is missing or 0.
double positive_number_or(const JsonField& field, double otherwise);

/// Sets the frequencies and the scale of a `config` that has its sizes, from config.json.
void read_rotary(const JsonField& root, ModelConfig& config);

}  // namespace collectives::detail
