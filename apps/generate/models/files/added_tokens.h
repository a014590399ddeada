#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "models/files/pattern.h"

namespace collectives::detail {

struct AddedToken {
  std::string text;  ///< Not empty.
  std::int32_t id = 0;
  bool single_word = false;  ///< It does not count next to a letter, a digit or the like.
  bool strip_left = false;   ///< It takes the spaces before it.
  bool strip_right = false;
  bool stays_text = false;  ///< It is found, which hides the tokens inside it, but is not cut out.
};

/// Finds the tokens that are cut out of a text before it is split into words.
class AddedTokenFinder {
 public:
  explicit AddedTokenFinder(std::vector<AddedToken> tokens = {});

  /// Appends to `ids` the leftmost, and then longest, matches, and visits the text between them, in order.
  void split(std::string_view text, std::vector<std::int32_t>& ids, const TextVisitor& visit) const;

 private:
  const AddedToken* longest_at_start(std::string_view text) const;

  std::vector<AddedToken> tokens_;  // sorted by text
  Pattern word_{R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])"};
  Pattern space_{R"(\p{White_Space})"};
};

}  // namespace collectives::detail
