#include "command/session.h"

#include <algorithm>
#include <atomic>
#include <csignal>

#include "base/text.h"
#include "command/program.h"
#include "models/files/unicode.h"

namespace collectives::tools {
namespace {

std::atomic<bool> has_signal = false;

void catch_signal(int signal, unsigned flags) {
  struct sigaction action{};
  action.sa_handler = [](int) { has_signal = true; };
  action.sa_flags = static_cast<int>(flags);
  ::sigaction(signal, &action, nullptr);
}

/// For the first rank, once it has text to lose. The handlers stay, since `timeout` sends its signal twice.
void catch_termination() {
  for (const int signal : {SIGTERM, SIGHUP}) {
    struct sigaction before{};
    ::sigaction(signal, nullptr, &before);
    // nohup ignores SIGHUP.
    if (before.sa_handler != SIG_IGN) catch_signal(signal, SA_RESTART);
  }
}

/// A model made for chat often takes a bare question for a whole turn, and ends it.
void suggest_chat(const GenerateInputs& inputs, std::span<const detail::Sequence> sequences) {
  const auto empty = std::ranges::find_if(sequences, [&](const detail::Sequence& sequence) {
    return sequence.ending == detail::Ending::end_token &&
           detail::trim_spaces(detail::decode_answer(inputs.answer_format(), sequence.tokens)).empty();
  });
  if (empty == sequences.end() || inputs.chat || !detail::has_chat_template(inputs.model.path)) return;
  say(fmt::format(
      "the model added no text to prompt {}; it is made for chat, so give --chat to get an answer",
      empty - sequences.begin() + 1));
}

}  // namespace

void catch_interrupt() { catch_signal(SIGINT, SA_RESETHAND); }
bool was_interrupted() noexcept { return has_signal; }

void print_rest(const GenerateFlags& flags, const GenerateInputs& inputs,
                const std::vector<detail::Tokens>& prompts, Transcript& transcript, std::string_view error) {
  const std::vector<detail::NewToken> tokens = transcript.tokens();
  if (tokens.empty()) return;
  StandardOutput output(transcript);
  if (!flags.json) {
    TextPrinter printer(inputs.answer_format(), inputs.prompts.size(), output);
    for (const detail::NewToken& token : tokens) printer.add(token);
    printer.finish();
  } else if (transcript.printed_bytes() == 0) {
    output.write(format_failure_json(error, tokens, prompts, inputs.answer_format()));
  }
}

GenerateSession::GenerateSession(const GenerateFlags& flags, const GenerateInputs& inputs)
    : flags_(flags),
      inputs_(inputs),
      transcript_(flags.transcript ? Transcript(*flags.transcript) : Transcript()),
      output_(transcript_, flags.relay) {
  const std::vector<detail::NewToken> earlier = transcript_.tokens();
  if (earlier.empty()) std::ranges::for_each(inputs.notes, say);
  if (!flags.logits_file.empty()) {
    logits_.emplace(flags.logits_file, inputs.prompts.size(), most_tokens(),
                    inputs.model.config.vocabulary_size,
                    /*keeps_rows=*/!earlier.empty());
  }
  if (flags.is_conversation()) {
    conversation_.emplace(inputs);
  } else {
    begin_answers(inputs.prompts.size());
    take_up(earlier);
  }
}

void GenerateSession::attach(detail::GenerationRequest& request) {
  request.prompts = inputs_.prompts;
  request.sampling = inputs_.sampling;
  request.returns_logits = logits_.has_value();
  request.should_stop = [this] { return should_stop(); };
  if (inputs_.chat) request.more_end_tokens = inputs_.chat->end_of_turn_tokens(*inputs_.tokenizer);
  if (conversation_) request.next_prompt = [this](detail::Progress& progress) { return next_turn(progress); };
  request.reaches_stop = [this](std::size_t sequence, std::int32_t token) {
    return reaches_stop(sequence, token);
  };
  request.on_prompt_progress = [this](std::size_t done, std::size_t total) { progress_.show(done, total); };
  request.on_token = [this](const detail::NewToken& token) {
    // A token that is in the transcript is never made again.
    if (logits_) logits_->add(token);
    transcript_.add(token);
    if (conversation_) conversation_->add(token);
    show(token);
  };
}

void GenerateSession::finish(const detail::GenerationReport& report) {
  if (!std::exchange(has_ended_, true)) print_report(report);
  if (was_interrupted()) throw std::runtime_error("interrupted");
  output_.check();
}

void GenerateSession::fail(std::string_view error) {
  transcript_.close();
  if (std::exchange(has_ended_, true)) return;
  end_answers();
  if (flags_.json) print_rest(flags_, inputs_, prompts(), transcript_, error);
}

void GenerateSession::begin_answers(std::size_t count) {
  progress_ = {};
  stop_finders_.assign(count, detail::AnswerStream(inputs_.answer_format()));
  if (!flags_.json) printer_.emplace(inputs_.answer_format(), count, most_tokens(), output_);
}

void GenerateSession::end_answers() {
  progress_.close();
  printer_.reset();
}

/// The relay drops the text that has been printed before.
void GenerateSession::take_up(const std::vector<detail::NewToken>& tokens) {
  answers_.sequences.resize(inputs_.prompts.size());
  for (const detail::NewToken& token : tokens) {
    detail::Sequence& sequence = answers_.sequences.at(token.sequence);
    sequence.tokens.push_back(token.token);
    sequence.ending = token.ending;
    reaches_stop(token.sequence, token.token);
    show(token);
  }
}

bool GenerateSession::reaches_stop(std::size_t sequence, std::int32_t token) {
  if (inputs_.stop_strings.empty()) return false;
  discarded_.clear();
  stop_finders_[sequence].push(token, discarded_);
  return stop_finders_[sequence].has_stopped();
}

void GenerateSession::show(const detail::NewToken& token) {
  if (!std::exchange(has_text_, true)) catch_termination();
  if (!printer_) return;
  progress_.close();
  printer_->add(
      {.sequence = conversation_ ? 0 : token.sequence, .token = token.token, .ending = token.ending});
}

std::optional<detail::Tokens> GenerateSession::next_turn(detail::Progress& progress) {
  // Both the reader of the answer and the writer of the next message may take any time.
  progress.excuse();
  end_answers();
  std::optional<detail::Tokens> prompt = conversation_->next_prompt([&] {
    progress.advance();
    progress.excuse();
    return !should_stop();
  });
  if (prompt) begin_answers(1);
  return prompt;
}

void GenerateSession::print_report(const detail::GenerationReport& report) {
  end_answers();
  if (flags_.json) {
    // Another rank's JSON would have other figures, so it could not complete a part of this one.
    transcript_.close();
    output_.write(format_generation_json(report, prompts(), inputs_.answer_format()));
  }
  // A conversation has said how each of its answers ended.
  const auto unexplained = std::span(report.sequences).first(inputs_.prompts.size());
  for (std::size_t number = 1; const detail::Sequence& sequence : unexplained) {
    if (sequence.ending == detail::Ending::context_length) {
      say(fmt::format("prompt {} filled the context after {} new tokens ({} is {})", number,
                      sequence.tokens.size(), inputs_.model.config.context_source,
                      inputs_.model.config.context_length));
    }
    ++number;
  }
  write_to_stderr(format_generation_table(report));
  suggest_chat(inputs_, unexplained);
}

}  // namespace collectives::tools
