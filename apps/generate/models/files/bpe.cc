#include "models/files/bpe.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <tuple>

#include "base/hash.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

/// Printable Latin-1 stands for itself, and the other 68 bytes follow in order from U+0100.
constexpr auto byte_of_character = [] {
  std::array<std::int16_t, 256 + 68> bytes{};
  std::size_t next = 256;
  for (std::int16_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[byte] = printable ? byte : std::int16_t{-1};
    if (!printable) bytes[next++] = byte;
  }
  return bytes;
}();

/// UTF-8 never has this byte.
constexpr char end_of_part = '\xFF';

std::string_view take_part(std::string_view& parts) {
  const std::string_view part = parts.substr(0, parts.find(end_of_part));
  parts.remove_prefix(part.size() + 1);
  return part;
}

}  // namespace

bool append_spelled_bytes(std::string_view spelling, std::string& bytes) {
  const std::size_t start = bytes.size();
  for (std::string_view rest = spelling; !rest.empty();) {
    const Utf8Start character = first_character(rest);
    if (character.code >= byte_of_character.size() || byte_of_character[character.code] < 0) {
      bytes.replace(start, std::string::npos, spelling);
      return false;
    }
    bytes += static_cast<char>(byte_of_character[character.code]);
    rest.remove_prefix(character.bytes);
  }
  return true;
}

void Bpe::add_token(const JsonField& field) {
  const std::size_t id = field.integer(0, largest_token);
  if (id < tokens_.size() && tokens_[id].exists) field.reject("another token has that id");
  add_token(id, field.key());
}

void Bpe::add_token(std::size_t id, std::string_view spelling) {
  if (id >= tokens_.size()) tokens_.resize(id + 1);
  Token& token = tokens_[id];
  token.exists = true;
  token.offset = bytes_.size();
  token.spelled = true;
  token.length = spelling.size();
  bytes_ += spelling;
  ++count_;
}

void Bpe::add_merge(const JsonField& field) {
  std::string_view left;
  std::string_view right;
  if (field.is(JsonKind::text)) {
    const std::string_view line = field.text();
    if (line.starts_with("#version")) return;
    left = line.substr(0, line.find(' '));
    right = line.substr(std::min(left.size() + 1, line.size()));
  } else if (const std::vector<JsonField> pair = field.items(); pair.size() == 2) {
    left = pair[0].text();
    right = pair[1].text();
  }
  for (const std::string_view part : {left, right}) {
    if (part.empty()) field.reject("it must be two tokens");
    (spelled_merges_ += part) += end_of_part;
  }
}

void Bpe::finish(const JsonField& model) {
  model.allow_only({"type", "dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix",
                    "fuse_unk", "byte_fallback", "ignore_merges", "vocab", "merges"});
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    model[option].require_off();
  }
  if (!model["vocab"].is(JsonKind::object) || count_ == 0) model["vocab"].reject("it must map tokens to ids");
  index_tokens({.byte_fallback = model["byte_fallback"].boolean_or(false),
                .ignore_merges = model["ignore_merges"].boolean_or(false)},
               model["vocab"]);
  if (model["unk_token"] && std::ranges::find(byte_tokens_, no_token) != byte_tokens_.end()) {
    model["unk_token"].reject("that is supported only where every byte has a token");
  }
  index_merges(model["merges"], "model.vocab");
}

void Bpe::respell_as_bytes() {
  const std::string spellings = std::exchange(bytes_, {});
  for (Token& token : tokens_) {
    const std::string_view spelling = std::string_view(spellings).substr(token.offset, token.length);
    token.offset = bytes_.size();
    token.spelled = append_spelled_bytes(spelling, bytes_);
    token.length = bytes_.size() - token.offset;
  }
}

void Bpe::index_tokens(const Options& options, const JsonField& vocabulary) {
  options_ = options;
  if (!options_.byte_fallback) respell_as_bytes();
  bytes_.shrink_to_fit();
  token_table_ = IndexTable(count_);
  for (std::int32_t id = 0; id < std::ssize(tokens_); ++id) {
    if (!tokens_[id].exists) continue;
    const std::string_view bytes = bytes_of(id);
    const auto is_same = [&](std::int32_t other) {
      return tokens_[other].spelled == tokens_[id].spelled && bytes_of(other) == bytes;
    };
    const std::int32_t twin = token_table_.put(std::hash<std::string_view>()(bytes), is_same, id);
    if (twin != no_token) vocabulary.reject("it lists one token twice, as {} and {}", twin, id);
  }
  for (std::size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    const std::string text =
        options_.byte_fallback ? fmt::format("<0x{:02X}>", byte) : std::string(1, static_cast<char>(byte));
    byte_tokens_[byte] = find(text);
    if (options_.byte_fallback && byte_tokens_[byte] == no_token)
      vocabulary.reject("byte_fallback needs {} in it", text);
  }
}

void Bpe::index_merges(const JsonField& merges, std::string_view vocabulary) {
  if (!merges.is(JsonKind::list)) merges.reject("it must be a list");
  const std::string spelled = std::move(spelled_merges_);
  const std::size_t count = std::ranges::count(spelled, end_of_part) / 2;
  merges_.reserve(count);
  merge_table_ = IndexTable(count);
  const auto id_of = [&](std::string_view spelling) {
    const std::int32_t id = find_spelled(spelling);
    if (id == no_token) {
      merges.reject("merge {} needs {}, which {} lacks", merges_.size(), quote_briefly(spelling), vocabulary);
    }
    return id;
  };
  for (std::string_view rest = spelled; !rest.empty();) {
    const std::string_view left = take_part(rest);
    const std::string_view right = take_part(rest);
    merges_.push_back({id_of(left), id_of(right), id_of(std::string(left).append(right))});
    index_merge(static_cast<std::int32_t>(merges_.size() - 1));
  }
}

// A repeated merge takes its later rank, as in `tokenizers`.
void Bpe::index_merge(std::int32_t rank) {
  const Merge& merge = merges_[rank];
  const auto is_same = [&](std::int32_t other) {
    return merges_[other].left == merge.left && merges_[other].right == merge.right;
  };
  merge_table_.put(mix(merge.left, merge.right), is_same, rank);
}

void Bpe::merge_by_scores(const std::vector<std::optional<float>>& scores) {
  const auto takes_part = [&](std::int32_t id) { return id != no_token && scores[id].has_value(); };
  for (std::int32_t id = 0; id < std::ssize(tokens_); ++id) {
    const std::string_view spelling = takes_part(id) ? bytes_of(id) : "";
    for (std::size_t cut = 1; cut < spelling.size(); ++cut) {
      const Merge merge{find(spelling.substr(0, cut)), find(spelling.substr(cut)), id};
      if (takes_part(merge.left) && takes_part(merge.right)) merges_.push_back(merge);
    }
  }
  const auto score_of = [&](const Merge& merge) { return scores[merge.result]; };
  std::ranges::sort(merges_, std::greater(), score_of);
  merge_table_ = IndexTable(merges_.size());
  for (std::int32_t rank = 0; rank < std::ssize(merges_); ++rank) {
    index_merge(rank);
    const bool is_tied = rank > 0 && score_of(merges_[rank]) == score_of(merges_[rank - 1]);
    tied_ranks_.push_back(is_tied ? tied_ranks_.back() : rank);
  }
}

std::int32_t Bpe::find(std::string_view bytes, bool spelled) const {
  return token_table_.find(std::hash<std::string_view>()(bytes), [&](std::int32_t id) {
    return tokens_[id].spelled == spelled && bytes_of(id) == bytes;
  });
}

std::int32_t Bpe::find_spelled(std::string_view spelling) const {
  if (options_.byte_fallback) return find(spelling);
  std::string bytes;
  const bool spelled = append_spelled_bytes(spelling, bytes);
  return find(bytes, spelled);
}

std::string_view Bpe::bytes_of(std::int32_t token) const noexcept {
  if (token < 0 || token >= std::ssize(tokens_)) return {};
  return {bytes_.data() + tokens_[token].offset, tokens_[token].length};
}

std::int32_t Bpe::rank_of(std::int32_t left, std::int32_t right) const {
  return merge_table_.find(mix(left, right), [&](std::int32_t rank) {
    return merges_[rank].left == left && merges_[rank].right == right;
  });
}

template <class Visitor>
void Bpe::visit_symbols(std::string_view word, Visitor visit) const {
  while (!word.empty()) {
    const std::string_view part = options_.byte_fallback ? word.substr(0, first_character(word).bytes) : word;
    word.remove_prefix(part.size());
    if (const std::int32_t token = options_.byte_fallback ? find(part) : no_token; token != no_token) {
      visit(token);
      continue;
    }
    for (const unsigned char byte : part) {
      // `tokenizers` drops a byte that has no token, and models were trained on what it gives.
      if (byte_tokens_[byte] != no_token) visit(byte_tokens_[byte]);
    }
  }
}

// A linked list of the word's tokens, and a heap of the merges between neighbours, take O(n log n).
void Bpe::encode(std::string_view word, std::vector<std::int32_t>& tokens) const {
  if (const std::int32_t whole = options_.ignore_merges ? find(word) : no_token; whole != no_token) {
    tokens.push_back(whole);
    return;
  }
  struct Link {
    std::int32_t token;
    std::size_t previous, next;
  };
  std::vector<Link> links;
  links.reserve(word.size() + 2);
  const auto append = [&](std::int32_t token) {
    links.push_back({token, links.size() - 1, links.size() + 1});
  };
  append(no_token);  // no merge takes either end
  visit_symbols(word, append);
  append(no_token);

  using Candidate = std::tuple<std::int32_t, std::size_t, std::int32_t>;  // order, left link, rank
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto consider = [&](std::size_t at) {
    const std::int32_t rank = rank_of(links[at].token, links[links[at].next].token);
    if (rank != no_token) candidates.emplace(tied_ranks_.empty() ? rank : tied_ranks_[rank], at, rank);
  };
  for (std::size_t at = 1; at + 2 < links.size(); ++at) consider(at);
  while (!candidates.empty()) {
    const auto [order, at, rank] = candidates.top();
    candidates.pop();
    Link& left = links[at];
    Link& right = links[left.next];
    if (left.token != merges_[rank].left || right.token != merges_[rank].right) continue;  // overtaken
    left.token = merges_[rank].result;
    right.token = no_token;
    left.next = right.next;
    links[left.next].previous = at;
    consider(left.previous);
    consider(at);
  }
  for (const Link& link : links) {
    if (link.token != no_token) tokens.push_back(link.token);
  }
}

}  // namespace collectives::detail
