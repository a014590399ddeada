// generation_config.json. docs/models.md lists the fields.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace collectives::detail {

class JsonField;

inline constexpr const char* generation_config_name = "generation_config.json";

using Tokens = std::vector<std::int32_t>;

/// How the logits are changed before a token is chosen, whether greedily or by sampling. Every token in it is
/// below the vocabulary's size.
struct LogitsRules {
  /// Makes the tokens of the sequence, its prompt included, less likely.
  float repetition_penalty = 1;
  /// No run of this many tokens comes twice. Zero allows all.
  std::size_t no_repeat_ngram_size = 0;
  /// None of these runs is completed.
  std::vector<Tokens> banned_runs{};
  /// None of these is the first new token.
  Tokens banned_first_tokens{};
  /// These tokens end a sequence, and are banned until the sequence has both of the lengths below. There may
  /// be none.
  Tokens end_tokens{};
  std::size_t min_length = 0;
  std::size_t min_new_tokens = 0;

  bool changes_logits() const noexcept {
    return repetition_penalty != 1 || no_repeat_ngram_size > 0 || !banned_runs.empty() ||
           !banned_first_tokens.empty() || min_length > 0 || min_new_tokens > 0;
  }
};

struct GenerationConfig {
  LogitsRules rules;

  // The rest counts only for sampling.
  bool do_sample = false;
  double temperature = 1;
  std::size_t top_k = 0;
  double top_p = 1;
  double min_p = 0;
  /// The error for a way of sampling that is not supported, or empty.
  std::string sampling_refusal;
};

/// `model` is the content of config.json, which stands in for a missing file. Throws invalid_argument naming
/// the file and the field.
GenerationConfig read_generation_config(const std::filesystem::path& folder, const JsonField& model,
                                        std::size_t vocabulary_size);

}  // namespace collectives::detail
