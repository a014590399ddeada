#include "command/conversation.h"

#include <unistd.h>

#include "base/errors.h"
#include "command/output.h"
#include "command/program.h"
#include "models/files/unicode.h"

namespace collectives::tools {

Conversation::Conversation(const GenerateInputs& inputs)
    : inputs_(inputs), is_interactive_(::isatty(STDIN_FILENO) != 0), messages_(inputs.opening) {}

void Conversation::add(const detail::NewToken& token) {
  answer_.tokens.push_back(token.token);
  answer_.ending = token.ending;
}

std::optional<detail::Tokens> Conversation::next_prompt(const std::function<bool()>& keep_waiting) {
  // A call that a lost rank has spoilt is made again.
  if (refusal_) throw Error(*refusal_);
  if (!messages_.empty() && messages_.back().role == "user") keep_answer();
  while (keep_waiting()) {
    if (is_interactive_) write_to_stderr("> ");
    const std::optional<std::string> line = lines_.next(keep_waiting);
    if (!line) {
      if (is_interactive_) write_to_stderr("\n");
      break;
    }
    if (detail::trim_spaces(*line).empty()) continue;
    try {
      keep_message(*line);
      return prompts_.back();
    } catch (const Error& error) {
      if (!is_interactive_) {
        refusal_.emplace(error.code(), fmt::format("message {}: {}", prompts_.size() + 1, error.what()));
        throw Error(*refusal_);
      }
      say(fmt::format("that message is dropped: {}", error.what()));
    }
  }
  return std::nullopt;
}

void Conversation::keep_answer() {
  if (answer_.ending == detail::Ending::max_tokens) {
    say(fmt::format("the answer was cut short by --max-tokens {}", answer_.tokens.size()));
  } else if (answer_.ending == detail::Ending::context_length) {
    say(fmt::format("the answer was cut short, since the model's context of {} tokens is full",
                    inputs_.model.config.context_length));
  }
  // The template ends the turn itself, and an end token need not be a special one.
  if (answer_.ending == detail::Ending::end_token) answer_.tokens.pop_back();
  messages_.push_back({"assistant", detail::decode_answer(inputs_.answer_format(), answer_.tokens)});
  answer_ = {};
}

void Conversation::keep_message(const std::string& message) {
  detail::Tokens prompt = inputs_.encode_chat(messages_, message);
  if (const std::size_t room = inputs_.model.config.context_length; prompt.size() > room) {
    detail::throw_invalid(
        "the context is full: the conversation would have {} tokens, but the model takes {}; shorten the "
        "message or start a new conversation",
        prompt.size(), room);
  }
  messages_.push_back({"user", message});
  prompts_.push_back(std::move(prompt));
}

}  // namespace collectives::tools
