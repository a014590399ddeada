// The text of a sequence's new tokens, up to a stop string.
#pragma once

#include <span>
#include <string>

#include "models/files/tokenizer.h"

namespace collectives::detail {

/// How tokens become an answer. What it refers to must outlive it, and each AnswerStream made from it.
struct AnswerFormat {
  const Tokenizer* tokenizer;
  /// Each is UTF-8, and not empty.
  std::span<const std::string> stop_strings{};
  /// The answer to a message is a text of its own.
  TextPlace place = TextPlace::continuation;
};

/// Decodes a token at a time, and leaves out special tokens. Text that may be the start of a stop string is
/// held back until that is known. A special token stops the text if a stop string is its name.
class AnswerStream {
 public:
  explicit AnswerStream(const AnswerFormat& format)
      : format_(format), stream_(*format.tokenizer, SpecialTokens::skip, format.place) {}

  /// Appends to `text`, unless it has stopped.
  void push(std::int32_t token, std::string& text);
  /// Appends what is held back.
  void finish(std::string& text);

  bool has_stopped() const noexcept { return has_stopped_; }

 private:
  /// Cuts held_ before the first stop string in it.
  void find_stop();
  /// The same with the bytes that the TextStream holds back, among which is Llama 2's line end.
  void find_stop_in_fallback_bytes();
  /// The length of the longest end of held_ that a stop string starts with.
  std::size_t undecided_bytes() const;

  AnswerFormat format_;
  TextStream stream_;
  std::string held_;
  bool has_stopped_ = false;
};

/// All that an AnswerStream gives for these tokens.
std::string decode_answer(const AnswerFormat& format, std::span<const std::int32_t> tokens);

}  // namespace collectives::detail
