// Draws the next token from a row of logits.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace collectives::detail {

/// The settings apply in this order, as in transformers.
struct Sampling {
  /// Zero takes the likeliest token.
  double temperature = 0;
  /// Keeps that many of the likeliest tokens. Zero keeps all.
  std::size_t top_k = 0;
  /// Keeps the fewest of the likeliest tokens whose probabilities add up to this.
  double top_p = 1;
  /// Keeps the tokens that have at least this share of the likeliest one's probability.
  double min_p = 0;
  std::uint64_t seed = 0;

  bool is_greedy() const noexcept { return temperature == 0; }
};

/// Throws the error for logits that are not finite.
[[noreturn]] void refuse_logits(std::int32_t sequence, std::int32_t position);

class Sampler {
 public:
  Sampler(const Sampling& sampling, std::size_t vocabulary_size);

  /// The random number depends on the seed, `sequence` and `position` alone, so the order and grouping of
  /// calls change nothing. It allocates nothing. Logits that give no distribution are an error.
  std::int32_t draw(std::span<const float> logits, std::int32_t sequence, std::int32_t position);

 private:
  struct Candidate {
    float logit;
    float weight;
    std::int32_t token;
  };

  Sampling sampling_;
  std::vector<Candidate> candidates_;
};

}  // namespace collectives::detail
