// Splits a Jinja template into tokens, with trim_blocks and lstrip_blocks on, as transformers has them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace collectives::detail::jinja {

enum class TokenKind { data, begin_output, begin_statement, end_tag, name, integer, string, symbol, end };

struct Token {
  TokenKind kind = TokenKind::end;
  /// A string's has its escapes resolved.
  std::string text;
  int line = 0;
};

/// `source` is UTF-8. The last token is an `end`. Throws Failure.
std::vector<Token> tokenize(std::string_view source);

}  // namespace collectives::detail::jinja
