#pragma once

#include <cstddef>

namespace collectives::detail {

inline constexpr std::size_t cache_line = 64;
inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;

constexpr std::size_t round_down(std::size_t value, std::size_t step) { return value / step * step; }
constexpr std::size_t round_up(std::size_t value, std::size_t step) {
  return round_down(value + step - 1, step);
}

}  // namespace collectives::detail
