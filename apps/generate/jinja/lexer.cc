#include "jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "jinja/strings.h"
#include "jinja/value.h"
#include "models/files/unicode.h"

namespace collectives::detail::jinja {
namespace {

/// Looking a name up is priced as one step.
constexpr std::size_t longest_name = 200;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_word_letter(char letter) { return is_ascii_alphanumeric(letter) || letter == '_'; }

/// Jinja reads every line end as \n, and drops one at the end of the template.
std::string normalize_line_ends(std::string_view source) {
  std::string text;
  for (std::size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) text += source[at] == '\r' ? '\n' : source[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Token> run() {
    while (read_data()) {
      const char kind = take(2)[1];
      if (!skip("-")) skip("+");
      kind == '#' ? skip_comment() : read_tag(kind == '%');
    }
    add(TokenKind::end, "");
    return std::move(tokens_);
  }

 private:
  std::string_view take(std::size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) is_at_line_start_ = taken.ends_with('\n');
    return taken;
  }

  bool skip(std::string_view text) { return rest_.starts_with(text) && !take(text.size()).empty(); }
  void skip_spaces() { take(rest_.size() - strip_left(rest_).size()); }
  void add(TokenKind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  /// Returns whether a tag follows.
  bool read_data() {
    std::size_t tag = rest_.find('{');
    while (tag != std::string_view::npos && rest_.substr(tag + 1, 1).find_first_of("{%#") != 0) {
      tag = rest_.find('{', tag + 1);
    }
    std::string_view data = rest_.substr(0, tag);
    const std::string_view opening = rest_.substr(data.size(), 3);
    if (opening.ends_with('-')) {
      data = strip_right(data);
    } else if (!opening.empty() && !opening.starts_with("{{") && !opening.ends_with('+')) {
      const std::size_t line_start = data.rfind('\n') + 1;
      if ((line_start > 0 || is_at_line_start_) && strip_left(data.substr(line_start)).empty()) {
        data = data.substr(0, line_start);
      }
    }
    if (!data.empty()) add(TokenKind::data, data);
    take(tag);
    return !rest_.empty();
  }

  /// Skips the end of a tag, if that comes next, with the white space that it removes.
  bool skip_closing(const std::string& closing) {
    const bool is_block = closing != "}}";
    if (skip("-" + closing)) {
      skip_spaces();
    } else if (!skip(closing)) {
      return is_block && skip("+" + closing);
    } else if (is_block) {
      skip("\n");
    }
    return true;
  }

  void skip_comment() {
    const int first_line = line_;
    while (!skip_closing("#}")) {
      if (take(1).empty()) fail("a comment is not closed", first_line);
    }
  }

  void read_tag(bool is_statement) {
    const int first_line = line_;
    const std::string closing = is_statement ? "%}" : "}}";
    add(is_statement ? TokenKind::begin_statement : TokenKind::begin_output, is_statement ? "{%" : "{{");
    int open_braces = 0;  // inside them, }} does not end the tag
    for (skip_spaces(); open_braces > 0 || !skip_closing(closing); skip_spaces()) {
      if (rest_.empty()) fail("a tag is not closed", first_line);
      if (rest_[0] == '"' || rest_[0] == '\'') {
        read_string();
      } else if (is_word_letter(rest_[0])) {
        read_word();
      } else {
        if (rest_[0] == '{') ++open_braces;
        if (rest_[0] == '}') --open_braces;
        read_symbol();
      }
    }
    tokens_.push_back({TokenKind::end_tag, closing, tokens_.back().line});
  }

  void read_word() {
    const std::string_view word = take(std::ranges::find_if_not(rest_, is_word_letter) - rest_.begin());
    if (word.size() > longest_name) fail("a name is too long", line_);
    if (is_digit(word[0]) && rest_.size() > 1 && rest_[0] == '.' && is_digit(rest_[1])) {
      refuse("a floating-point number", {}, line_);
    }
    add(is_digit(word[0]) ? TokenKind::integer : TokenKind::name, word);
  }

  void read_symbol() {
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (skip(pair)) return add(TokenKind::symbol, pair);
    }
    add(TokenKind::symbol, take(first_character(rest_).bytes));
  }

  void read_string() {
    const int first_line = line_;
    const std::string_view mark = take(1);
    std::string text;
    while (!skip(mark)) {
      if (rest_.empty()) fail("a string is not closed", first_line);
      if (skip("\\")) {
        read_escape(text);
      } else {
        text += take(1);
      }
    }
    add(TokenKind::string, text);
  }

  void read_escape(std::string& text) {
    if (rest_.empty() || skip("\n")) return;
    const std::string_view letter = take(first_character(rest_).bytes);
    if (const std::size_t index = std::string_view(R"(\'"abfnrtv)").find(letter);
        index != std::string_view::npos) {
      text += "\\'\"\a\b\f\n\r\t\v"[index];
    } else if (letter == "x" || letter == "u" || letter == "U") {
      append_utf8(read_code(letter == "x" ? 2 : letter == "u" ? 4 : 8), text);
    } else if (is_digit(letter[0]) || letter == "N" || letter.size() > 1) {
      refuse("the escape", "\\" + std::string(letter), line_);
    } else {
      text.append("\\").append(letter);
    }
  }

  char32_t read_code(std::size_t digits) {
    const std::string hex(take(digits));
    std::uint32_t code = 0;
    const char* end = std::from_chars(hex.data(), hex.data() + hex.size(), code, 16).ptr;
    if (hex.size() < digits || end != hex.data() + digits || code > 0x10FFFF ||
        (code >= 0xD800 && code <= 0xDFFF)) {
      fail("an escape in a string gives no character", line_);
    }
    return code;
  }

  std::string_view rest_;
  int line_ = 1;
  bool is_at_line_start_ = true;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  const std::string text = normalize_line_ends(source);
  return Lexer(text).run();
}

}  // namespace collectives::detail::jinja
