// The steps of tokenizer.json that imitate SentencePiece, which Llama 2 and Mistral were trained with. A
// space is written as U+2581, and a character that has no token falls back to tokens such as <0xE2> for its
// bytes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "models/files/json_file.h"
#include "models/files/normalizer.h"
#include "models/files/pattern.h"

namespace collectives::detail {

/// The pre-tokenizer of that name.
struct Metaspace {
  enum class Prepend { never, first, always };

  static Metaspace read(const JsonField& step);
  /// Visits the words of a text between added tokens. `is_first` says that nothing comes before it.
  void split(std::string_view text, bool is_first, const TextVisitor& visit) const;

  Replacement space{.from = " ", .to = "\u2581"};
  Prepend prepend = Prepend::always;
  bool splits = false;
};

/// What a token adds to a text.
struct DecodedToken {
  std::string bytes;
  bool is_fallback = false;  ///< It is one byte, spelled like <0xE2>.
};

/// The decoders Replace, ByteFallback, Fuse and perhaps Strip.
struct ByteFallbackDecoder {
  /// `steps` are those of the Sequence in `field`.
  static ByteFallbackDecoder read(const JsonField& field, const std::vector<JsonField>& steps);
  DecodedToken decode(std::string_view spelling) const;

  Replacement space{.from = "\u2581", .to = " "};
  bool strips_first_space = false;
};

}  // namespace collectives::detail
