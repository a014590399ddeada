#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "models/files/json_file.h"

namespace collectives::detail {

using TextVisitor = std::function<void(std::string_view)>;

/// A regular expression over valid UTF-8, which cannot match an empty text. Threads can share it.
class Pattern {
 public:
  /// One of our own, in PCRE2's syntax.
  explicit Pattern(std::string_view source);
  /// One from tokenizer.json, written for Oniguruma. Syntax that PCRE2 would read differently is refused.
  explicit Pattern(const JsonField& field);

  /// Visits the matches and the text between them, in order.
  void split(std::string_view text, const TextVisitor& visit) const;
  bool matches_start(std::string_view text) const;

 private:
  /// Returns what is wrong with it, if anything.
  std::string compile(std::string_view source);

  std::shared_ptr<void> code_;
};

}  // namespace collectives::detail
