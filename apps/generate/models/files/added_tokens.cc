#include "models/files/added_tokens.h"

#include <algorithm>
#include <span>

#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

/// The character that ends at `end`; empty at the start.
std::string_view character_before(std::string_view text, std::size_t end) {
  std::size_t begin = end;
  while (begin > 0 && is_continuation_byte(text[--begin])) continue;
  return text.substr(begin, end - begin);
}

}  // namespace

AddedTokenFinder::AddedTokenFinder(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::ranges::sort(tokens_, {}, &AddedToken::text);
}

// Tokens with a common start are neighbours, so narrowing the range a byte at a time walks a trie.
const AddedToken* AddedTokenFinder::longest_at_start(std::string_view text) const {
  const AddedToken* longest = nullptr;
  std::span<const AddedToken> range = tokens_;
  for (std::size_t at = 0; at < text.size() && !range.empty(); ++at) {
    const auto byte_at = [at](const AddedToken& token) { return static_cast<unsigned char>(token.text[at]); };
    range = std::ranges::equal_range(range, static_cast<unsigned char>(text[at]), {}, byte_at);
    for (; !range.empty() && range[0].text.size() == at + 1; range = range.subspan(1)) longest = range.data();
  }
  return longest;
}

void AddedTokenFinder::split(std::string_view text, std::vector<std::int32_t>& ids,
                             const TextVisitor& visit) const {
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size();) {
    const AddedToken* const token = longest_at_start(text.substr(at));
    if (token == nullptr) {
      ++at;
      continue;
    }
    std::size_t begin = at;
    at += token->text.size();
    if (token->stays_text) continue;
    if (token->single_word &&
        (word_.matches_start(character_before(text, begin)) || word_.matches_start(text.substr(at)))) {
      continue;
    }
    while (token->strip_left && begin > done && space_.matches_start(character_before(text, begin))) {
      begin -= character_before(text, begin).size();
    }
    if (begin > done) visit(text.substr(done, begin - done));
    ids.push_back(token->id);
    // The search goes on from `at`, so a token made of spaces is found even among those stripped here.
    done = token->strip_right ? std::max(done, at) : at;
    while (token->strip_right && space_.matches_start(text.substr(done))) {
      done += first_character(text.substr(done)).bytes;
    }
  }
  if (done < text.size()) visit(text.substr(done));
}

}  // namespace collectives::detail
