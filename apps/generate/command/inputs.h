// All of a `collectives generate` job that can be checked without loading a weight.
#pragma once

#include "command/flags.h"
#include "command/prompts.h"
#include "models/answer_stream.h"
#include "models/chat_template.h"
#include "models/generator.h"

namespace collectives::tools {

/// Downloads it if need be.
detail::LlamaFiles fetch_model(const GenerateFlags& flags, detail::Progress& progress);

struct GenerateInputs {
  /// `ranks` is the size of the job, if it has been started. Only the first stage has `texts`, which are
  /// empty for a conversation.
  GenerateInputs(const GenerateFlags& flags, detail::LlamaFiles files, std::optional<int> ranks,
                 const std::optional<std::vector<Prompt>>& texts, detail::Progress& progress);

  detail::AnswerFormat answer_format() const noexcept {
    return {&*tokenizer, stop_strings, chat ? detail::TextPlace::start : detail::TextPlace::continuation};
  }
  /// The prompt that asks for an answer to `message`, after `earlier` ones. It needs `chat`.
  detail::Tokens encode_chat(std::vector<detail::ChatMessage> earlier, const std::string& message) const;

  detail::LlamaFiles model;
  std::vector<std::string> notes;
  pipeline::Plan plan;

  // The rest is the first stage's alone.
  detail::Sampling sampling;
  std::optional<detail::Tokenizer> tokenizer;
  std::vector<std::string> stop_strings;
  std::optional<detail::ChatTemplate> chat;
  /// The system message, if there is one.
  std::vector<detail::ChatMessage> opening;
  std::vector<detail::Tokens> prompts;
};

}  // namespace collectives::tools
