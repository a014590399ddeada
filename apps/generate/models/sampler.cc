#include "models/sampler.h"

#include <algorithm>
#include <cmath>

#include "base/errors.h"
#include "base/hash.h"

namespace collectives::detail {
namespace {

/// In [0, 1).
double uniform_for(std::uint64_t seed, std::int32_t sequence, std::int32_t position) {
  const std::uint64_t bits = mix(mix(mix(0, seed), sequence), position);
  return static_cast<double>(bits >> 11) * 0x1p-53;
}

}  // namespace

void refuse_logits(std::int32_t sequence, std::int32_t position) {
  throw_error(ErrorCode::system,
              "the logits after position {} of prompt {} are not finite; check the weights", position,
              sequence + 1);
}

Sampler::Sampler(const Sampling& sampling, std::size_t vocabulary_size)
    : sampling_(sampling), candidates_(sampling.is_greedy() ? 0 : vocabulary_size) {}

std::int32_t Sampler::draw(std::span<const float> logits, std::int32_t sequence, std::int32_t position) {
  const float largest = std::ranges::max(logits);
  if (!std::isfinite(largest) || std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); })) {
    refuse_logits(sequence, position);
  }
  if (sampling_.is_greedy())
    return static_cast<std::int32_t>(std::ranges::find(logits, largest) - logits.begin());
  std::span<Candidate> kept = candidates_;
  for (std::size_t token = 0; token < kept.size(); ++token) {
    kept[token] = {logits[token], 0, static_cast<std::int32_t>(token)};
  }
  // A total order, so that no result depends on how the standard library treats equals.
  const auto likelier = [](const Candidate& a, const Candidate& b) {
    return a.logit != b.logit ? a.logit > b.logit : a.token < b.token;
  };
  if (sampling_.top_k != 0 && sampling_.top_k < kept.size()) {
    std::ranges::partial_sort(kept, kept.begin() + static_cast<std::ptrdiff_t>(sampling_.top_k), likelier);
    kept = kept.first(sampling_.top_k);
  }

  double total = 0;
  for (Candidate& candidate : kept) {
    const double exponent = (static_cast<double>(candidate.logit) - largest) / sampling_.temperature;
    candidate.weight = static_cast<float>(std::exp(exponent));
    total += candidate.weight;
  }

  if (sampling_.top_p < 1) {
    // A heap gives up the few tokens that are needed without sorting the rest.
    const auto less_likely = [&](const Candidate& a, const Candidate& b) { return likelier(b, a); };
    std::ranges::make_heap(kept, less_likely);
    const double wanted = sampling_.top_p * total;
    auto end = kept.end();
    total = 0;
    do {
      std::pop_heap(kept.begin(), end--, less_likely);
      total += end->weight;
    } while (total < wanted && end != kept.begin());
    kept = {end, kept.end()};
  }

  if (sampling_.min_p > 0) {
    // The likeliest token's weight is 1.
    total = 0;
    for (Candidate& candidate : kept) {
      if (candidate.weight < sampling_.min_p) candidate.weight = 0;
      total += candidate.weight;
    }
  }

  double left = uniform_for(sampling_.seed, sequence, position) * total;
  std::int32_t chosen = 0;
  for (const Candidate& candidate : kept) {
    if (candidate.weight == 0) continue;
    chosen = candidate.token;
    left -= candidate.weight;
    if (left < 0) break;
  }
  return chosen;
}

}  // namespace collectives::detail
