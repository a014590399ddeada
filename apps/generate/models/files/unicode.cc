#include "models/files/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <map>
#include <vector>

namespace collectives::detail {
namespace {

using CodePoints = std::vector<utf8proc_int32_t>;

int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// utf8proc's own ordering of marks takes quadratic time on a long run of them.
void order_marks(CodePoints& codes) {
  const auto is_mark = [](utf8proc_int32_t code) { return combining_class(code) != 0; };
  for (auto run = codes.begin(); (run = std::find_if(run, codes.end(), is_mark)) != codes.end();) {
    const auto end = std::find_if_not(run, codes.end(), is_mark);
    // Marks of one class keep their order. Clang 19 warns inside libstdc++ 12's std::stable_sort.
    std::multimap<int, utf8proc_int32_t> marks;
    for (auto mark = run; mark != end; ++mark) marks.emplace(combining_class(*mark), *mark);
    for (const auto& mark : marks) *run++ = mark.second;
  }
}

void append_composed(CodePoints& codes, std::string& text) {
  order_marks(codes);
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  for (const utf8proc_int32_t code : codes) append_utf8(code, text);
  codes.clear();
}

}  // namespace

Utf8Start first_character(std::string_view text) noexcept {
  using enum Utf8Start::State;
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {whole, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {};
  const std::size_t bytes = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF.
  unsigned least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  unsigned most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7F >> bytes);
  for (std::size_t at = 1; at < bytes; ++at, least = 0x80, most = 0xBF) {
    if (at == text.size()) return {cut_short, at};
    const auto byte = static_cast<unsigned char>(text[at]);
    if (byte < least || byte > most) return {invalid, at};
    code = code << 6 | (byte & 0x3F);
  }
  return {whole, bytes, code};
}

std::size_t find_invalid_utf8(std::string_view text) noexcept {
  for (std::size_t at = 0; at < text.size();) {
    const Utf8Start start = first_character(text.substr(at));
    if (start.state != Utf8Start::State::whole) return at;
    at += start.bytes;
  }
  return std::string_view::npos;
}

std::string repair_utf8(std::string_view text) {
  std::string repaired;
  while (!text.empty()) {
    const Utf8Start start = first_character(text);
    repaired += start.state == Utf8Start::State::whole ? text.substr(0, start.bytes) : replacement_character;
    text.remove_prefix(start.bytes);
  }
  return repaired;
}

void append_utf8(char32_t code, std::string& text) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto count = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), count);
}

std::string to_nfc(std::string_view text) {
  std::string composed;
  CodePoints codes;
  while (!text.empty()) {
    const Utf8Start start = first_character(text);
    text.remove_prefix(start.bytes);
    // U+11A7 composes with nothing, but utf8proc 2.8 drops it after a Hangul syllable.
    if (start.code == 0x11A7) append_composed(codes, composed);
    std::array<utf8proc_int32_t, 4> parts{};  // Unicode's longest canonical decomposition
    const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(start.code), parts.data(),
                                               std::ssize(parts), UTF8PROC_DECOMPOSE, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + std::min(count, std::ssize(parts)));
  }
  append_composed(codes, composed);
  return composed;
}

}  // namespace collectives::detail
