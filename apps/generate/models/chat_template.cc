#include "models/chat_template.h"

#include "base/errors.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

/// The token that `text` starts with, apart from spaces, if that is a special one.
void add_leading_special_token(std::string_view text, const Tokenizer& tokenizer, Tokens& tokens) {
  for (const std::int32_t token : tokenizer.encode(text, SpecialTokens::skip)) {
    const std::string_view bytes = tokenizer.bytes_of(token, SpecialTokens::skip);
    if (bytes.empty()) return tokens.push_back(token);
    if (!trim_spaces(bytes).empty()) return;
  }
}

}  // namespace

ChatTemplate::ChatTemplate(const ChatConfig& config) : template_(config.source, config.origin) {
  for (const auto& [name, token] : config.special_tokens) special_tokens_[name] = jinja::Value::string(token);
}

std::string ChatTemplate::render(std::span<const ChatMessage> messages, bool add_generation_prompt) const {
  using jinja::Value;
  jinja::List list;
  std::size_t input_bytes = 0;
  for (const ChatMessage& message : messages) {
    if (const std::size_t bad = find_invalid_utf8(message.content); bad != std::string_view::npos) {
      throw_invalid("the {} message is not valid UTF-8: byte {} is 0x{:02X}", message.role, bad,
                    static_cast<unsigned char>(message.content[bad]));
    }
    list.push_back(
        Value::dict({{"role", Value::string(message.role)}, {"content", Value::string(message.content)}}));
    input_bytes += message.content.size() + 256;  // even an empty message takes work
  }
  jinja::Dict variables = special_tokens_;
  variables["messages"] = Value::list(std::move(list));
  variables["add_generation_prompt"] = Value::boolean(add_generation_prompt);
  variables["tools"] = variables["documents"] = Value::none();
  return template_.render(
      variables, {.work = (32 << 20) + 64 * input_bytes, .output_bytes = (1 << 20) + 4 * input_bytes});
}

Tokens ChatTemplate::encode(std::span<const ChatMessage> messages, const Tokenizer& tokenizer) const {
  Tokens tokens = tokenizer.encode(render(messages), SpecialTokens::skip);
  if (tokens.empty()) throw_invalid("the chat template gives no text");
  return tokens;
}

Tokens ChatTemplate::end_of_turn_tokens(const Tokenizer& tokenizer) const {
  Tokens tokens;
  if (const auto end = special_tokens_.find("eos_token"); end != special_tokens_.end()) {
    add_leading_special_token(end->second.text(), tokenizer, tokens);
  }
  const std::string answer = "ANSWER";
  try {
    const std::string text =
        render({{{"user", "?"}, {"assistant", answer}}}, /*add_generation_prompt=*/false);
    if (const std::size_t start = text.rfind(answer); start != std::string::npos) {
      add_leading_special_token(text.substr(start + answer.size()), tokenizer, tokens);
    }
  } catch (const Error&) {
    // A template that refuses this sample says nothing about how turns end.
  }
  return tokens;
}

}  // namespace collectives::detail
