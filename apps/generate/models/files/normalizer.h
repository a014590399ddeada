// The "normalizer" of tokenizer.json.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "models/files/json_file.h"

namespace collectives::detail {

/// A text of one character. Steps that write no more than that cannot blow a text up.
const std::string& read_character(const JsonField& field);

/// A step of the type Replace, in a normalizer or a decoder.
struct Replacement {
  static Replacement read(const JsonField& step);
  std::string apply(std::string_view text) const;

  std::string from;  ///< Not empty.
  std::string to;
};

/// Without steps it changes nothing. It never makes a text empty.
class Normalizer {
 public:
  void add_step(const JsonField& step);
  void add_nfc() { steps_.push_back({Step::Kind::nfc, {}}); }
  void add_prepend(std::string text) {
    steps_.push_back({Step::Kind::prepend, {.from = {}, .to = std::move(text)}});
  }
  void add_replacement(Replacement texts) { steps_.push_back({Step::Kind::replace, std::move(texts)}); }

  /// `text` is not empty.
  std::string apply(std::string_view text) const;

 private:
  struct Step {
    enum class Kind { nfc, prepend, replace };
    Kind kind;
    Replacement texts;  // Prepend has only `to`
  };

  std::vector<Step> steps_;
};

}  // namespace collectives::detail
