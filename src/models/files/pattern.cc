#include "models/files/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <new>

#include "core/errors.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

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
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* const code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.begin()), source.size(),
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
