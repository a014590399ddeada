// Small values, moved a word at a time.
//
// A load that spans several recent stores cannot take its value from them, and waits until they have reached
// the cache. Compilers copy structs 16 bytes at a time, so nearly every copy of a fresh one stalls like that.
// On an EPYC those stalls were half of what a small call cost.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace collectives::detail {

template <class T>
using Words = std::array<std::uint64_t, sizeof(T) / sizeof(std::uint64_t)>;

template <class T>
[[gnu::always_inline]] inline std::uint64_t word_of(const T& value, std::size_t index) noexcept {
  static_assert(std::has_unique_object_representations_v<T> && sizeof(T) == sizeof(Words<T>));
  std::uint64_t word = 0;
  std::memcpy(&word, reinterpret_cast<const std::byte*>(&value) + index * sizeof word, sizeof word);
  asm("" : "+r"(word));  // keeps the loads from being joined
  return word;
}

/// Calls `visit(index, word)` for each of the words of `value`, which has no padding.
template <class T, class Visit>
[[gnu::always_inline]] inline void for_each_word(const T& value, Visit visit) noexcept {
#pragma GCC unroll 4
  for (std::size_t index = 0; index < std::tuple_size_v<Words<T>>; ++index)
    visit(index, word_of(value, index));
}

template <class T>
[[gnu::always_inline]] inline void copy_words(T& to, const T& from) noexcept {
  for_each_word(from, [&](std::size_t index, std::uint64_t word) {
    std::memcpy(reinterpret_cast<std::byte*>(&to) + index * sizeof word, &word, sizeof word);
  });
}

template <class T>
[[gnu::always_inline]] inline bool same_words(const T& a, const T& b) noexcept {
  std::uint64_t difference = 0;
  for_each_word(a, [&](std::size_t index, std::uint64_t word) { difference |= word ^ word_of(b, index); });
  return difference == 0;
}

}  // namespace collectives::detail
