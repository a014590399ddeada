// Hashes that every rank computes alike, for naming things and for comparing lists cheaply.
#pragma once

#include <cstdint>
#include <string_view>

namespace collectives::detail {

/// Folds `value` into `seed`. Every bit of both reaches every bit of the result.
constexpr std::uint64_t mix(std::uint64_t seed, std::uint64_t value) {
  std::uint64_t bits = seed * 0x9E3779B97F4A7C15 + value + 1;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

constexpr std::uint64_t hash_text(std::string_view text, std::uint64_t seed = 0) {
  for (const char letter : text) seed = mix(seed, static_cast<unsigned char>(letter));
  return seed;
}

}  // namespace collectives::detail
