// A vocabulary and its merges, in a few flat arrays: the "model" of tokenizer.json.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "models/files/json_file.h"

namespace collectives::detail {

inline constexpr std::int32_t no_token = -1;
/// Bounds the memory that one large id in a file can claim.
inline constexpr std::int32_t largest_token = (1 << 22) - 1;

/// A byte-level file spells each byte as one printable character. Appends the bytes that `spelling` stands
/// for; if it has any other character, appends it as it is and returns false.
bool append_spelled_bytes(std::string_view spelling, std::string& bytes);

/// A hash table of indexes into an array that holds the keys.
class IndexTable {
 public:
  explicit IndexTable(std::size_t entries = 0) : slots_(std::bit_ceil(2 * entries + 1), no_token) {}

  /// The index that `is_wanted` accepts, or no_token.
  template <class Predicate>
  std::int32_t find(std::uint64_t hash, Predicate is_wanted) const {
    return slots_[probe(hash, is_wanted)];
  }
  /// Returns the index that it replaces, or no_token.
  template <class Predicate>
  std::int32_t put(std::uint64_t hash, Predicate is_wanted, std::int32_t index) {
    return std::exchange(slots_[probe(hash, is_wanted)], index);
  }

 private:
  template <class Predicate>
  std::size_t probe(std::uint64_t hash, Predicate is_wanted) const {
    for (;; ++hash) {
      const std::size_t slot = hash & (slots_.size() - 1);
      if (slots_[slot] == no_token || is_wanted(slots_[slot])) return slot;
    }
  }

  std::vector<std::int32_t> slots_;
};

class Bpe {
 public:
  /// While the file is parsed, these take the elements of model.vocab and model.merges, in either order.
  void add_token(const JsonField& field);
  void add_merge(const JsonField& field);
  /// Then this checks them and the options.
  void finish(const JsonField& model);

  struct Options {
    bool byte_fallback = false;
    /// A word that is a token is not merged from its bytes.
    bool ignore_merges = false;
  };
  /// The same in steps, for GGUF: add the tokens, index them, and then index the merges or give scores. The
  /// fields are for messages.
  void add_token(std::size_t id, std::string_view spelling);
  void index_tokens(const Options& options, const JsonField& vocabulary);
  void index_merges(const JsonField& merges, std::string_view vocabulary);
  /// As in SentencePiece, two tokens merge if they spell a third: the highest score first, and of equal ones
  /// the leftmost. A token without a score takes no part.
  void merge_by_scores(const std::vector<std::optional<float>>& scores);

  /// One more than the largest id.
  std::size_t size() const noexcept { return tokens_.size(); }
  std::size_t count() const noexcept { return count_; }
  std::int32_t find_spelled(std::string_view spelling) const;
  /// Empty if there is no such token. With byte fallback it is the spelling.
  std::string_view bytes_of(std::int32_t token) const noexcept;

  void encode(std::string_view word, std::vector<std::int32_t>& tokens) const;

 private:
  struct Token {
    std::uint32_t offset = 0;
    std::uint32_t length : 30 = 0;
    std::uint32_t exists : 1 = 0;
    std::uint32_t spelled : 1 = 0;  ///< If not, no word can give it.
  };
  struct Merge {
    std::int32_t left, right, result;
  };

  std::int32_t find(std::string_view bytes, bool spelled = true) const;
  /// The pair's index in merges_, or no_token.
  std::int32_t rank_of(std::int32_t left, std::int32_t right) const;
  /// Visits a token for each byte of the word or, with byte fallback, for each character that has one.
  template <class Visitor>
  void visit_symbols(std::string_view word, Visitor visit) const;
  void respell_as_bytes();
  void index_merge(std::int32_t rank);

  std::string bytes_;
  std::vector<Token> tokens_;
  std::size_t count_ = 0;
  IndexTable token_table_;
  std::array<std::int32_t, 256> byte_tokens_{};

  std::string spelled_merges_;  // until finish(): two parts for each merge
  std::vector<Merge> merges_;
  IndexTable merge_table_;
  /// For each merge, the first rank that has its score. Empty if the ranks alone give the order.
  std::vector<std::int32_t> tied_ranks_;
  Options options_;
};

}  // namespace collectives::detail
