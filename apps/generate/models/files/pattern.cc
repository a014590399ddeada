#include "models/files/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <new>

#include "base/errors.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

// What Unicode 15 and 16 added. The patterns of `tokenizers` know these, and PCRE2 10.40 to 10.42 does not.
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

std::string describe_pcre2_error(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

class Matcher {
 public:
  explicit Matcher(const void* code)
      : code_(static_cast<const pcre2_code*>(code)),
        data_(pcre2_match_data_create(1, nullptr), pcre2_match_data_free) {
    if (!data_) throw std::bad_alloc();
  }

  bool find(std::string_view text, std::size_t from, std::uint32_t options = 0) {
    // Checking the rest of the text for every match would take quadratic time.
    const int result = pcre2_match(code_, reinterpret_cast<PCRE2_SPTR>(text.begin()), text.size(), from,
                                   options | PCRE2_NO_UTF_CHECK, data_.get(), nullptr);
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
      throw_invalid("the pre_tokenizer of tokenizer.json cannot split this text: {}",
                    describe_pcre2_error(result));
    }
    return result >= 0;
  }
  std::size_t begin() const { return pcre2_get_ovector_pointer(data_.get())[0]; }
  std::size_t end() const { return pcre2_get_ovector_pointer(data_.get())[1]; }

 private:
  const pcre2_code* code_;
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data_;
};

/// The length of the escape that starts `rest`, or 0 if the two engines differ on it. They differ on
/// scripts, so \p is for general categories.
std::size_t shared_escape_length(std::string_view rest) {
  if (rest.size() < 2) return 0;
  if (rest[1] == 'p' || rest[1] == 'P') {
    const std::size_t close = rest.find('}');
    return (close == 4 || close == 5) && rest[2] == '{' ? close + 1 : 0;
  }
  const bool shared =
      !is_ascii_alphanumeric(rest[1]) || std::string_view("sSdDrntf").find(rest[1]) != std::string_view::npos;
  return shared ? 2 : 0;
}

bool starts_differing_syntax(std::string_view rest, bool in_class) {
  if (in_class) return rest.starts_with('[') || rest.starts_with("&&");
  if (rest.starts_with("(?")) {
    for (const char* group : {"(?:", "(?i:", "(?=", "(?!", "(?>", "(?<=", "(?<!"}) {
      if (rest.starts_with(group)) return false;
    }
    return true;
  }
  return rest.starts_with("(*") || rest.starts_with("{,") || rest.starts_with("}+") || rest.starts_with("}?");
}

std::string from_oniguruma(const JsonField& field) {
  std::string translated;
  bool in_class = false;
  for (std::string_view rest = field.text(); !rest.empty();) {
    const std::size_t length = rest[0] == '\\' ? shared_escape_length(rest) : 1;
    if (length == 0 || starts_differing_syntax(rest, in_class)) {
      field.reject("the syntax at {} is not supported", quote_briefly(rest.substr(0, 8)));
    }
    const std::string_view item = rest.substr(0, length);
    if (item == "[" || item == "]") in_class = item == "[";
    // PCRE2's \s also takes U+180E.
    translated += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
    rest.remove_prefix(length);
  }
  return translated;
}

std::string add_recent_characters(std::string_view source) {
  std::string widened;
  for (bool in_class = false; !source.empty();) {
    const bool is_category = source.starts_with(R"(\p{L})") || source.starts_with(R"(\p{N})");
    const std::string_view item = source.substr(0, is_category ? 5 : source[0] == '\\' ? 2 : 1);
    source.remove_prefix(item.size());
    if (item == "[" || item == "]") in_class = item == "[";
    if (is_category) {
      const std::string members = std::string(item[3] == 'L' ? recent_letters : recent_numbers).append(item);
      widened += in_class ? members : fmt::format("[{}]", members);
    } else {
      widened += item;
    }
  }
  return widened;
}

}  // namespace

Pattern::Pattern(std::string_view source) {
  const std::string problem = compile(source);
  if (!problem.empty()) throw_error(ErrorCode::system, "PCRE2 cannot compile {}: {}", source, problem);
}

Pattern::Pattern(const JsonField& field) {
  const std::string problem = compile(from_oniguruma(field));
  if (!problem.empty()) field.reject("it cannot be used: {}", problem);
}

std::string Pattern::compile(std::string_view source) {
  const std::string widened = add_recent_characters(source);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* const code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(widened.data()), widened.size(),
                                         PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr);
  if (code == nullptr) return describe_pcre2_error(error);
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  std::uint32_t matches_empty = 0;
  pcre2_pattern_info(code, PCRE2_INFO_MATCHEMPTY, &matches_empty);
  if (matches_empty != 0) return "it matches an empty text";
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // where that fails, the interpreter runs it
  return {};
}

void Pattern::split(std::string_view text, const TextVisitor& visit) const {
  Matcher match(code_.get());
  std::size_t done = 0;
  for (; done < text.size() && match.find(text, done); done = match.end()) {
    if (match.begin() > done) visit(text.substr(done, match.begin() - done));
    visit(text.substr(match.begin(), match.end() - match.begin()));
  }
  if (done < text.size()) visit(text.substr(done));
}

bool Pattern::matches_start(std::string_view text) const {
  return !text.empty() && Matcher(code_.get()).find(text, 0, PCRE2_ANCHORED);
}

}  // namespace collectives::detail
