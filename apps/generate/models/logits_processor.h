// Applies a model's LogitsRules, on the stage that chooses the tokens.
#pragma once

#include <span>
#include <vector>

#include "models/batch.h"
#include "models/files/generation_config.h"

namespace collectives::detail {

/// The processor allocates nothing after construction.
class LogitsProcessor {
 public:
  LogitsProcessor(LogitsRules rules, const BatchLimits& limits, std::size_t vocabulary_size);

  /// Must see every micro-batch, since the rules depend on each sequence's tokens so far.
  void observe(const BatchView& batch);
  /// `logits` follow the last token observed in `slot`, whose last `new_tokens` came after its prompt. The
  /// result lasts until the next call.
  std::span<const float> apply(std::span<const float> logits, std::int32_t slot, std::size_t new_tokens);

 private:
  void ban(std::span<const std::int32_t> tokens);
  /// Bans the last token of `run` if the sequence ends with the others.
  void ban_completion(std::span<const std::int32_t> sequence, std::span<const std::int32_t> run);

  LogitsRules rules_;
  std::vector<Tokens> sequences_;  // by slot
  std::vector<float> scores_;
};

}  // namespace collectives::detail
