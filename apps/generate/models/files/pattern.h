#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "models/files/json_file.h"

struct re_pattern_buffer;

namespace collectives::detail {

using TextVisitor = std::function<void(std::string_view)>;

/// A regular expression in Oniguruma's syntax, over valid UTF-8. Threads can share it.
class Pattern {
 public:
  explicit Pattern(std::string_view source);
  /// One from tokenizer.json. A mistake in it is invalid_argument.
  explicit Pattern(const JsonField& field);

  /// Visits the matches and the text between them, in order. No part is empty.
  void split(std::string_view text, const TextVisitor& visit) const;
  bool matches_start(std::string_view text) const;

 private:
  /// Returns what is wrong with it, if anything.
  std::string compile(std::string_view source);

  std::shared_ptr<re_pattern_buffer> regex_;
};

}  // namespace collectives::detail
