#include "models/answer_stream.h"

#include <algorithm>

#include "models/files/unicode.h"

namespace collectives::detail {

void AnswerStream::push(std::int32_t token, std::string& text) {
  if (has_stopped_) return;
  const Tokenizer& tokenizer = *format_.tokenizer;
  if (tokenizer.bytes_of(token, SpecialTokens::skip).empty() &&
      std::ranges::count(format_.stop_strings, tokenizer.bytes_of(token, SpecialTokens::keep)) > 0) {
    finish(text);
    has_stopped_ = true;
    return;
  }
  stream_.push(token, held_);
  find_stop();
  if (!has_stopped_ && !format_.stop_strings.empty()) find_stop_in_fallback_bytes();
  const std::size_t ready = held_.size() - (has_stopped_ ? 0 : undecided_bytes());
  text.append(held_, 0, ready);
  held_.erase(0, ready);
}

void AnswerStream::finish(std::string& text) {
  if (has_stopped_) return;
  stream_.finish(held_);
  find_stop();
  text += held_;
  held_.clear();
}

void AnswerStream::find_stop() {
  std::size_t first = std::string::npos;
  for (const std::string& stop : format_.stop_strings) first = std::min(first, held_.find(stop));
  has_stopped_ = first != std::string::npos;
  if (has_stopped_) held_.resize(first);
}

void AnswerStream::find_stop_in_fallback_bytes() {
  AnswerStream ended = *this;
  ended.stream_.finish(ended.held_);
  if (ended.held_.ends_with(replacement_character)) return;  // a character may still be on its way
  ended.find_stop();
  if (ended.has_stopped_) *this = std::move(ended);
}

std::size_t AnswerStream::undecided_bytes() const {
  for (std::string_view end = held_; !end.empty(); end.remove_prefix(1)) {
    for (const std::string& stop : format_.stop_strings) {
      if (stop.starts_with(end)) return end.size();
    }
  }
  return 0;
}

std::string decode_answer(const AnswerFormat& format, std::span<const std::int32_t> tokens) {
  AnswerStream stream(format);
  std::string text;
  for (const std::int32_t token : tokens) stream.push(token, text);
  stream.finish(text);
  return text;
}

}  // namespace collectives::detail
