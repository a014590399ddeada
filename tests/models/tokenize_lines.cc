// Usage: tokenize_lines MODEL. For check_tokenizer.py, it answers each line of input with a line of JSON.
// A line is "text HEX", with the bytes of a text, or "ids" and some numbers.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <iostream>
#include <sstream>

#include "models/files/tokenizer.h"

namespace {

using collectives::detail::SpecialTokens;
using collectives::detail::TextPlace;
using collectives::detail::TextStream;
using collectives::detail::Tokenizer;

std::string as_json(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    quoted += code < ' ' || letter == '"' || letter == '\\' ? fmt::format("\\u{:04x}", code)
                                                            : std::string(1, letter);
  }
  return quoted + '"';
}

std::string streamed(const Tokenizer& tokenizer, const std::vector<std::int32_t>& ids,
                     SpecialTokens special) {
  TextStream stream(tokenizer, special, TextPlace::start);
  std::string text;
  for (const std::int32_t id : ids) stream.push(id, text);
  stream.finish(text);
  return text;
}

void answer(const Tokenizer& tokenizer, const std::string& line) {
  std::istringstream words(line);
  std::string word;
  words >> word;
  if (word == "text") {
    std::string hex;
    std::string text;
    words >> hex;
    for (std::size_t at = 0; at < hex.size(); at += 2)
      text += static_cast<char>(std::stoi(hex.substr(at, 2), nullptr, 16));
    fmt::print("[[{}], [{}]]\n", fmt::join(tokenizer.encode(text), ", "),
               fmt::join(tokenizer.encode(text, SpecialTokens::skip), ", "));
    return;
  }
  std::vector<std::int32_t> ids;
  for (std::int32_t id = 0; words >> id;) ids.push_back(id);
  std::vector<std::string> texts;
  for (const SpecialTokens special : {SpecialTokens::keep, SpecialTokens::skip}) {
    texts.push_back(as_json(tokenizer.decode(ids, special, TextPlace::start)));
    texts.push_back(as_json(streamed(tokenizer, ids, special)));
  }
  fmt::print("[{}]\n", fmt::join(texts, ", "));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("give a GGUF file, or the folder that holds tokenizer.json");
  const Tokenizer tokenizer(argv[1]);
  for (std::string line; std::getline(std::cin, line);) answer(tokenizer, line);
} catch (const std::exception& error) {
  fmt::print(stderr, "tokenize_lines: {}\n", error.what());
  return 1;
}
