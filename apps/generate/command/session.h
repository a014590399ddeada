// The first rank's dealings with the user of `collectives generate`.
#pragma once

#include "command/conversation.h"
#include "command/inputs.h"
#include "command/output.h"
#include "command/prompt_progress.h"

namespace collectives::tools {

/// The first Ctrl-C lets the first rank wind the job down, and a second ends the process.
void catch_interrupt();
bool was_interrupted() noexcept;

/// Prints what a job that failed had produced and not yet printed.
void print_rest(const GenerateFlags& flags, const GenerateInputs& inputs,
                const std::vector<detail::Tokens>& prompts, Transcript& transcript, std::string_view error);

class GenerateSession {
 public:
  /// It goes on from what a lost first rank has left in the transcript. The arguments must outlive it.
  GenerateSession(const GenerateFlags& flags, const GenerateInputs& inputs);

  void attach(detail::GenerationRequest& request);
  detail::Answers& answers() noexcept { return answers_; }

  /// Only the first call of either prints. Each finish() throws if the job is to fail after all.
  void finish(const detail::GenerationReport& report);
  void fail(std::string_view error);

 private:
  std::size_t most_tokens() const { return std::min(flags_.max_tokens, inputs_.model.config.context_length); }
  bool should_stop() const { return was_interrupted() || output_.has_failed(); }
  const std::vector<detail::Tokens>& prompts() const {
    return conversation_ ? conversation_->prompts() : inputs_.prompts;
  }

  void begin_answers(std::size_t count);
  void end_answers();
  void take_up(const std::vector<detail::NewToken>& tokens);
  bool reaches_stop(std::size_t sequence, std::int32_t token);
  void show(const detail::NewToken& token);
  std::optional<detail::Tokens> next_turn(detail::Progress& progress);
  void print_report(const detail::GenerationReport& report);

  const GenerateFlags& flags_;
  const GenerateInputs& inputs_;
  Transcript transcript_;
  detail::Answers answers_;
  bool has_text_ = false;
  bool has_ended_ = false;
  StandardOutput output_;
  std::optional<Conversation> conversation_;
  PromptProgress progress_;
  /// By sequence. The printer has streams of its own, since it may lag behind.
  std::vector<detail::AnswerStream> stop_finders_;
  std::string discarded_;
  std::optional<BackgroundPrinter> printer_;
  std::optional<LogitsFile> logits_;
};

}  // namespace collectives::tools
