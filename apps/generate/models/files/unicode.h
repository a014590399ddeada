#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace collectives::detail {

inline constexpr std::string_view replacement_character = "\xEF\xBF\xBD";

constexpr bool is_ascii_alphanumeric(char letter) {
  return (letter >= '0' && letter <= '9') || (letter >= 'a' && letter <= 'z') ||
         (letter >= 'A' && letter <= 'Z');
}
/// One that needs no quoting in a path or a URL.
constexpr bool is_name_character(char letter) {
  return is_ascii_alphanumeric(letter) || letter == '_' || letter == '-' || letter == '.';
}
constexpr std::string_view trim_spaces(std::string_view text) {
  constexpr std::string_view spaces = " \t\r\n";
  text = text.substr(0, text.find_last_not_of(spaces) + 1);
  return text.empty() ? text : text.substr(text.find_first_not_of(spaces));
}

/// Editors on Windows start a file with one. It is no part of the text.
constexpr std::string_view skip_byte_order_marks(std::string_view text) {
  constexpr std::string_view mark = "\xEF\xBB\xBF";
  while (text.starts_with(mark)) text.remove_prefix(mark.size());
  return text;
}

constexpr bool is_continuation_byte(char byte) { return (byte & 0xC0) == 0x80; }

/// How some bytes begin. What is not whole is the longest run that could begin a character, or one byte:
/// the unit that Unicode recommends replacing with one U+FFFD.
struct Utf8Start {
  enum class State { whole, cut_short, invalid };
  State state = State::invalid;
  std::size_t bytes = 1;
  char32_t code = 0;  ///< If whole.
};
/// `text` is not empty.
Utf8Start first_character(std::string_view text) noexcept;

/// The offset of the first byte that is not UTF-8, or npos.
std::size_t find_invalid_utf8(std::string_view text) noexcept;
std::string repair_utf8(std::string_view text);
void append_utf8(char32_t code, std::string& text);

/// Normalization form C of valid UTF-8.
std::string to_nfc(std::string_view text);

}  // namespace collectives::detail
