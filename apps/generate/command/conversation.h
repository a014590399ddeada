// `collectives generate --chat` without a prompt: each line of standard input is a message.
#pragma once

#include "command/inputs.h"
#include "command/prompts.h"

namespace collectives::tools {

class Conversation {
 public:
  /// The inputs must outlive it.
  explicit Conversation(const GenerateInputs& inputs);

  /// Takes the next token of the current answer.
  void add(const detail::NewToken& token);

  /// Waits for a message, as InputLines does, and returns the prompt of the whole conversation. A message
  /// that does not fit or is not text throws invalid_argument, except on a terminal, where it is dropped.
  std::optional<detail::Tokens> next_prompt(const std::function<bool()>& keep_waiting);

  /// Of every turn so far.
  const std::vector<detail::Tokens>& prompts() const noexcept { return prompts_; }

 private:
  void keep_answer();
  void keep_message(const std::string& message);

  const GenerateInputs& inputs_;
  bool is_interactive_;
  InputLines lines_;
  std::vector<detail::ChatMessage> messages_;
  std::vector<detail::Tokens> prompts_;
  detail::Sequence answer_;
  std::optional<Error> refusal_;
};

}  // namespace collectives::tools
