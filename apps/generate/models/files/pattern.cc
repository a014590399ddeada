#include "models/files/pattern.h"

#include <oniguruma.h>

#include <algorithm>
#include <array>
#include <new>

#include "base/errors.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

// What Unicode 15 and 16 added. The Oniguruma inside `tokenizers` knows these, and Debian 12's does not.
constexpr std::string_view recent_letters =
    R"(\x{1C89}-\x{1C8A}\x{A7CB}-\x{A7CD}\x{A7DA}-\x{A7DC}\x{105C0}-\x{105F3}\x{10D4A}-\x{10D65})"
    R"(\x{10D6F}-\x{10D85}\x{10EC2}-\x{10EC4}\x{1123F}-\x{11240}\x{11380}-\x{11389}\x{1138B}\x{1138E})"
    R"(\x{11390}-\x{113B5}\x{113B7}\x{113D1}\x{113D3}\x{11BC0}-\x{11BE0}\x{11F02}\x{11F04}-\x{11F10})"
    R"(\x{11F12}-\x{11F33}\x{1342F}\x{13441}-\x{13446}\x{13460}-\x{143FA}\x{16100}-\x{1611D})"
    R"(\x{16D40}-\x{16D6C}\x{18CFF}\x{1B132}\x{1B155}\x{1DF25}-\x{1DF2A}\x{1E030}-\x{1E06D})"
    R"(\x{1E4D0}-\x{1E4EB}\x{1E5D0}-\x{1E5ED}\x{1E5F0}\x{2B739}\x{2EBF0}-\x{2EE5D}\x{31350}-\x{323AF})";
constexpr std::string_view recent_numbers =
    R"(\x{10D40}-\x{10D49}\x{116D0}-\x{116E3}\x{11BF0}-\x{11BF9}\x{11F50}-\x{11F59}\x{16130}-\x{16139})"
    R"(\x{16D70}-\x{16D79}\x{1CCF0}-\x{1CCF9}\x{1D2C0}-\x{1D2D3}\x{1E4F0}-\x{1E4F9}\x{1E5F1}-\x{1E5FA})";

/// Gives some classes the members that they have in newer versions of Oniguruma. Its classes nest, so a
/// replacement is the same inside one and outside.
std::string update_classes(std::string_view source) {
  const std::array<std::pair<std::string_view, std::string>, 4> updates = {{
      {R"(\p{L})", fmt::format(R"([\p{{L}}{}])", recent_letters)},
      {R"(\p{N})", fmt::format(R"([\p{{N}}{}])", recent_numbers)},
      {"[:punct:]", R"([\p{P}\p{S}])"},
      {"[:^punct:]", R"([^\p{P}\p{S}])"},
  }};
  std::string updated;
  while (!source.empty()) {
    const auto* const update =
        std::ranges::find_if(updates, [&](const auto& entry) { return source.starts_with(entry.first); });
    const bool found = update != updates.end();
    const std::string_view item = found ? update->first : source.substr(0, source[0] == '\\' ? 2 : 1);
    updated += found ? std::string_view(update->second) : item;
    source.remove_prefix(item.size());
  }
  return updated;
}

std::string describe_oniguruma_error(int error, OnigErrorInfo info = {}) {
  std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> message{};
  onig_error_code_to_str(message.data(), error, &info);
  return repair_utf8(reinterpret_cast<const char*>(message.data()));
}

const OnigUChar* as_oniguruma_text(std::string_view text) {
  return reinterpret_cast<const OnigUChar*>(std::to_address(text.begin()));
}

/// Whether a search or a match found anything. It fails if the pattern backtracks beyond Oniguruma's limit.
bool is_match(int result) {
  if (result < 0 && result != ONIG_MISMATCH) {
    throw_invalid("the pre_tokenizer of tokenizer.json cannot split this text: {}",
                  describe_oniguruma_error(result));
  }
  return result >= 0;
}

}  // namespace

Pattern::Pattern(std::string_view source) {
  const std::string problem = compile(source);
  if (!problem.empty()) throw_error(ErrorCode::system, "Oniguruma cannot compile {}: {}", source, problem);
}

Pattern::Pattern(const JsonField& field) {
  const std::string problem = compile(field.text());
  if (!problem.empty()) field.reject("it cannot be used: {}", problem);
}

std::string Pattern::compile(std::string_view source) {
  static OnigEncoding encoding = ONIG_ENCODING_UTF8;
  static const int started = [] {
    // Its own limit on backtracking is for one starting place, of which a search tries many.
    onig_set_retry_limit_in_search(10 * onig_get_retry_limit_in_match());
    return onig_initialize(&encoding, 1);
  }();
  if (started != ONIG_NORMAL) return describe_oniguruma_error(started);

  const std::string updated = update_classes(source);
  const OnigUChar* const begin = as_oniguruma_text(updated);
  OnigRegex regex = nullptr;
  OnigErrorInfo info{};
  const int result = onig_new(&regex, begin, begin + updated.size(), ONIG_OPTION_NONE, encoding,
                              ONIG_SYNTAX_ONIGURUMA, &info);
  if (result != ONIG_NORMAL) return describe_oniguruma_error(result, info);
  regex_.reset(regex, onig_free);
  return {};
}

void Pattern::split(std::string_view text, const TextVisitor& visit) const {
  const auto release = [](OnigRegion* region) { onig_region_free(region, 1); };
  const std::unique_ptr<OnigRegion, decltype(release)> match(onig_region_new(), release);
  if (!match) throw std::bad_alloc();
  const OnigUChar* const begin = as_oniguruma_text(text);
  const OnigUChar* const end = begin + text.size();
  std::size_t done = 0;
  const auto cut_at = [&](std::size_t at) {
    if (at > done) visit(text.substr(done, at - done));
    done = at;
  };
  for (std::size_t from = 0; from < text.size();) {
    if (!is_match(onig_search(regex_.get(), begin, end, begin + from, end, match.get(), ONIG_OPTION_NONE)))
      break;
    cut_at(match->beg[0]);
    cut_at(match->end[0]);
    // An empty match would be found again.
    from = done > from ? done : from + first_character(text.substr(from)).bytes;
  }
  cut_at(text.size());
}

bool Pattern::matches_start(std::string_view text) const {
  const OnigUChar* const begin = as_oniguruma_text(text);
  return !text.empty() &&
         is_match(onig_match(regex_.get(), begin, begin + text.size(), begin, nullptr, ONIG_OPTION_NONE));
}

}  // namespace collectives::detail
