#include "jinja/strings.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "models/files/unicode.h"

namespace collectives::detail::jinja {
namespace {

class CharacterSet {
 public:
  explicit CharacterSet(std::optional<std::string_view> characters) : is_white_space_(!characters) {
    for (std::string_view rest = characters.value_or(""); !rest.empty();) {
      codes_.insert(first_character(take_character(rest)).code);
    }
  }

  bool has_first_of(std::string_view text) const {
    const char32_t code = first_character(text).code;
    if (!is_white_space_) return codes_.contains(code);
    return (code >= 0x09 && code <= 0x0D) || (code >= 0x1C && code <= 0x20) || code == 0x85 || code == 0xA0 ||
           code == 0x1680 || (code >= 0x2000 && code <= 0x200A) || code == 0x2028 || code == 0x2029 ||
           code == 0x202F || code == 0x205F || code == 0x3000;
  }

 private:
  bool is_white_space_;
  std::set<char32_t> codes_;
};

}  // namespace

std::string_view take_character(std::string_view& text) {
  const std::string_view character = text.substr(0, first_character(text).bytes);
  text.remove_prefix(character.size());
  return character;
}

std::size_t count_characters(std::string_view text) {
  return text.size() - static_cast<std::size_t>(std::ranges::count_if(text, is_continuation_byte));
}

std::string_view strip_left(std::string_view text, std::optional<std::string_view> characters) {
  const CharacterSet stripped(characters);
  while (!text.empty() && stripped.has_first_of(text)) take_character(text);
  return text;
}

std::string_view strip_right(std::string_view text, std::optional<std::string_view> characters) {
  const CharacterSet stripped(characters);
  while (!text.empty()) {
    std::size_t last = text.size() - 1;
    while (last > 0 && is_continuation_byte(text[last])) --last;
    if (!stripped.has_first_of(text.substr(last))) break;
    text = text.substr(0, last);
  }
  return text;
}

// std::string_view::find takes quadratic time at worst.
std::size_t find_part(std::string_view text, std::string_view part) {
  if (part.empty()) return 0;
  const auto* found = static_cast<const char*>(::memmem(text.data(), text.size(), part.data(), part.size()));
  return found == nullptr ? std::string_view::npos : static_cast<std::size_t>(found - text.data());
}

}  // namespace collectives::detail::jinja
