// Turns a conversation into the text that a model was trained on.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "jinja/template.h"
#include "models/files/chat_config.h"
#include "models/files/generation_config.h"
#include "models/files/tokenizer.h"

namespace collectives::detail {

struct ChatMessage {
  /// "system", "user" or "assistant".
  std::string role;
  std::string content;
};

/// Every error is invalid_argument.
class ChatTemplate {
 public:
  explicit ChatTemplate(const std::filesystem::path& model) : ChatTemplate(read_chat_config(model)) {}

  /// What transformers' apply_chat_template() gives. The messages are UTF-8.
  std::string render(std::span<const ChatMessage> messages, bool add_generation_prompt = true) const;
  /// The tokens of that, to which the tokenizer adds none of its own.
  Tokens encode(std::span<const ChatMessage> messages, const Tokenizer& tokenizer) const;

  /// The tokenizer's eos_token, and the special token that the template puts after an answer. Some models'
  /// generation_config.json lists neither.
  Tokens end_of_turn_tokens(const Tokenizer& tokenizer) const;

 private:
  explicit ChatTemplate(const ChatConfig& config);

  jinja::Template template_;
  jinja::Dict special_tokens_;
};

}  // namespace collectives::detail
