#include "models/logits_processor.h"

#include <algorithm>
#include <limits>

namespace collectives::detail {

LogitsProcessor::LogitsProcessor(LogitsRules rules, const BatchLimits& limits, std::size_t vocabulary_size)
    : rules_(std::move(rules)), sequences_(limits.slots), scores_(vocabulary_size) {
  for (Tokens& sequence : sequences_) sequence.reserve(limits.positions);
}

void LogitsProcessor::observe(const BatchView& batch) {
  for (std::size_t row = 0; row < batch.tokens.size(); ++row) {
    Tokens& sequence = sequences_[batch.slots[row]];
    sequence.resize(batch.positions[row]);
    sequence.push_back(batch.tokens[row]);
  }
}

std::span<const float> LogitsProcessor::apply(std::span<const float> logits, std::int32_t slot,
                                              std::size_t new_tokens) {
  const std::span<const std::int32_t> sequence = sequences_[slot];
  std::ranges::copy(logits, scores_.begin());
  // Reading from `logits` penalises a token once, however often it has come.
  for (const std::int32_t token : sequence) {
    const float logit = logits[token];
    scores_[token] = logit < 0 ? logit * rules_.repetition_penalty : logit / rules_.repetition_penalty;
  }
  const std::size_t ngram = rules_.no_repeat_ngram_size;
  for (std::size_t start = 0; ngram > 0 && start + ngram <= sequence.size(); ++start) {
    ban_completion(sequence, sequence.subspan(start, ngram));
  }
  for (const Tokens& run : rules_.banned_runs) ban_completion(sequence, run);

  if (new_tokens == 0) ban(rules_.banned_first_tokens);
  if (sequence.size() < rules_.min_length || new_tokens < rules_.min_new_tokens) ban(rules_.end_tokens);
  return scores_;
}

void LogitsProcessor::ban(std::span<const std::int32_t> tokens) {
  for (const std::int32_t token : tokens) scores_[token] = -std::numeric_limits<float>::infinity();
}

void LogitsProcessor::ban_completion(std::span<const std::int32_t> sequence,
                                     std::span<const std::int32_t> run) {
  const std::size_t before = run.size() - 1;
  if (before <= sequence.size() && std::ranges::equal(sequence.last(before), run.first(before)))
    ban(run.last(1));
}

}  // namespace collectives::detail
