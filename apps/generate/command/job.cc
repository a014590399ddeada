// Starts the stages of `collectives generate`, and is each of them.
#include <collectives/init.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>

#include "base/config.h"
#include "base/errors.h"
#include "base/limits.h"
#include "base/text.h"
#include "base/wire.h"
#include "command/conversation.h"
#include "command/flags.h"
#include "command/inputs.h"
#include "command/output.h"
#include "command/program.h"
#include "command/prompt_progress.h"
#include "command/prompts.h"
#include "cuda/runtime.h"
#include "models/files/unicode.h"
#include "models/memory_use.h"
#include "models/model_transfer.h"
#include "models/together.h"

namespace collectives::tools {
namespace {

/// A GPU needs more rows than a CPU to be kept busy. This is not tuned.
constexpr std::size_t gpu_chunk_rows = 512;

std::atomic<bool> was_interrupted = false;

void catch_signal(int signal, unsigned flags) {
  struct sigaction action{};
  action.sa_handler = [](int) { was_interrupted = true; };
  action.sa_flags = static_cast<int>(flags);
  ::sigaction(signal, &action, nullptr);
}

/// The first Ctrl-C lets the first stage wind the job down, and a second ends the process.
void catch_interrupt() { catch_signal(SIGINT, SA_RESETHAND); }

/// For the first stage, once it has text to lose. The handlers stay, since `timeout` sends its signal twice.
void catch_termination() {
  for (const int signal : {SIGTERM, SIGHUP}) {
    struct sigaction before{};
    ::sigaction(signal, nullptr, &before);
    // nohup ignores SIGHUP.
    if (before.sa_handler != SIG_IGN) catch_signal(signal, SA_RESTART);
  }
}

/// A thread for each physical core, shared among the ranks that a launcher has left on the same cores or
/// under the same CPU quota.
int share_of_cores(GroupCoordinator& world) {
  const std::vector<std::vector<int>> cores = physical_cores();
  const std::vector<detail::CpuQuota> quotas = detail::cpu_quotas();
  const std::string host_name = world.rank_info(world.rank()).host_name;
  const auto sharers_of = [&](const auto& resource) {
    const std::string own = detail::encode(std::string_view(host_name), resource);
    return std::ranges::count(world.all_gather_bytes(own), own);
  };
  const auto share = std::ssize(cores) / sharers_of(cores);
  const auto under_quota = sharers_of(quotas);
  return std::max(static_cast<int>(quotas.empty() ? share : std::min(share, quotas[0].cores() / under_quota)),
                  1);
}

GroupCoordinator join_with(const StageDevice& wanted) {
  if (wanted.device == Device::cpu()) {
    // NCCL needs a GPU on every rank, even on one that computes on its CPU.
    const bool needs_gpu = detail::Config::from_environment().device_backend == BackendKind::nccl;
    return init({.device = needs_gpu ? std::nullopt : wanted.device});
  }
  // A rank whose GPU is missing joins without one, so that it can tell the others why it fails.
  const bool is_missing = wanted.device && wanted.device->index() >= detail::load_cuda().device_count;
  return init({.device = is_missing ? Device::cpu() : wanted.device});
}

compute::ComputeDevice open_stage_device(const StageDevice& wanted, Device of_group, int threads) {
  const compute::DeviceOptions options{.threads = threads};
  if (wanted.name == "auto") {
    try {
      return compute::ComputeDevice(of_group, options);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unavailable) throw;
      say(fmt::format("using the CPU: {}", error.what()));
      return compute::ComputeDevice(Device::cpu(), options);
    }
  }
  if (wanted.name == "cuda" && of_group.is_cuda()) return compute::ComputeDevice(of_group, options);
  return compute::ComputeDevice(wanted.name, options);
}

/// Prints what a job that failed had produced and not yet printed.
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

/// The first stage's dealings with the user.
class GenerateSession {
 public:
  GenerateSession(const GenerateFlags& flags, const GenerateInputs& inputs)
      : flags_(flags),
        inputs_(inputs),
        transcript_(flags.transcript ? Transcript(*flags.transcript) : Transcript()),
        output_(transcript_) {
    std::ranges::for_each(inputs.notes, say);
    if (flags.is_conversation()) conversation_.emplace(inputs);
    if (!flags.logits_file.empty()) {
      logits_.emplace(flags.logits_file, inputs.prompts.size(), most_tokens(),
                      inputs.model.config.vocabulary_size);
    }
  }

  void attach(detail::GenerationRequest& request) {
    request.prompts = inputs_.prompts;
    request.sampling = inputs_.sampling;
    request.returns_logits = logits_.has_value();
    request.should_stop = [this] { return should_stop(); };
    if (inputs_.chat) request.more_end_tokens = inputs_.chat->end_of_turn_tokens(*inputs_.tokenizer);
    if (conversation_) {
      request.next_prompt = [this](detail::Progress& progress) { return next_turn(progress); };
    } else {
      begin_answers(inputs_.prompts.size());
    }
    if (!inputs_.stop_strings.empty()) {
      request.reaches_stop = [this](std::size_t sequence, std::int32_t token) {
        discarded_.clear();
        stop_finders_[sequence].push(token, discarded_);
        return stop_finders_[sequence].has_stopped();
      };
    }
    request.on_prompt_progress = [this](std::size_t done, std::size_t total) { progress_.show(done, total); };
    request.on_token = [this](const detail::NewToken& token) {
      if (!std::exchange(has_text_, true)) catch_termination();
      transcript_.add(token);
      if (conversation_) conversation_->add(token);
      if (printer_) {
        progress_.close();
        printer_->add(
            {.sequence = conversation_ ? 0 : token.sequence, .token = token.token, .ending = token.ending});
      }
      if (logits_) logits_->add(token);
    };
  }

  void finish(const detail::GenerationReport& report) {
    end_answers();
    if (flags_.json) output_.write(format_generation_json(report, prompts(), inputs_.answer_format()));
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
    if (was_interrupted) throw std::runtime_error("interrupted");
    output_.check();
  }

  void fail(std::string_view error) {
    end_answers();
    if (flags_.json) print_rest(flags_, inputs_, prompts(), transcript_, error);
  }

 private:
  std::size_t most_tokens() const { return std::min(flags_.max_tokens, inputs_.model.config.context_length); }
  bool should_stop() const { return was_interrupted || output_.has_failed(); }
  const std::vector<detail::Tokens>& prompts() const {
    return conversation_ ? conversation_->prompts() : inputs_.prompts;
  }

  void begin_answers(std::size_t count) {
    progress_ = {};
    stop_finders_.assign(count, detail::AnswerStream(inputs_.answer_format()));
    if (!flags_.json) printer_.emplace(inputs_.answer_format(), count, most_tokens(), output_);
  }

  void end_answers() {
    progress_.close();
    printer_.reset();
  }

  std::optional<detail::Tokens> next_turn(detail::Progress& progress) {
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

  const GenerateFlags& flags_;
  const GenerateInputs& inputs_;
  Transcript transcript_;
  bool has_text_ = false;
  StandardOutput output_;
  std::optional<Conversation> conversation_;
  PromptProgress progress_;
  /// By sequence. The printer has streams of its own, since it may lag behind.
  std::vector<detail::AnswerStream> stop_finders_;
  std::string discarded_;
  std::optional<BackgroundPrinter> printer_;
  std::optional<LogitsFile> logits_;
};

/// Without `texts`, the first stage reads them.
void run_stage(const GenerateFlags& flags, int rank, std::optional<std::vector<Prompt>> texts) {
  // A list of the wrong length is refused below, on every rank.
  const StageDevice& wanted = flags.devices[static_cast<std::size_t>(rank) % flags.devices.size()];
  GroupCoordinator world = join_with(wanted);
  const int cores = share_of_cores(world);

  std::optional<compute::ComputeDevice> device;
  std::optional<GenerateInputs> inputs;
  std::optional<GenerateSession> session;
  detail::GenerationRequest request{.max_tokens = flags.max_tokens,
                                    .ignores_end_tokens = flags.ignore_eos,
                                    .repetition_penalty = flags.decoding.repetition_penalty,
                                    .cache_type = flags.cache_type,
                                    .planning = flags.plan.empty()     ? detail::Planning::when_it_pays
                                                : flags.plan == "auto" ? detail::Planning::always
                                                                       : detail::Planning::never,
                                    .idle_memory_bytes = detail::peak_resident_bytes()};
  detail::fail_together(world, [&](detail::Progress& progress) {
    if (world.is_first_rank() && !texts) {
      progress.excuse();
      texts = read_prompts(flags);
      progress.advance();
    }
    device = open_stage_device(wanted, world.device(), flags.threads.value_or(cores));
    if (!world.is_first_rank()) return;
    inputs.emplace(flags, fetch_model(flags, progress), world.size(), texts, progress);
    session.emplace(flags, *inputs).attach(request);
  });
  std::optional<detail::LlamaFiles> shared =
      detail::share_model(world, inputs ? &inputs->model : nullptr, flags.model);
  detail::fail_together(world, [&](detail::Progress& progress) {
    if (shared) inputs.emplace(flags, std::move(*shared), world.size(), texts, progress);
    catch_interrupt();
  });
  if (device->device().is_cuda()) request.chunk_rows = gpu_chunk_rows;

  detail::GenerationReport report;
  try {
    report = detail::generate(world, inputs->model, *device, inputs->plan, request);
  } catch (const std::exception& error) {
    if (session) session->fail(error.what());
    throw;
  }
  if (session) session->finish(report);
}

void start_stages(const GenerateFlags& flags, const GenerateInputs& inputs,
                  const std::vector<Prompt>& texts) {
  const int ranks = static_cast<int>(inputs.plan.layers.size()) * flags.tensor_parallel;
  Transcript transcript;
  const PromptFlags prompt_flags(texts);
  std::vector<std::string> arguments = flags.arguments;
  arguments.insert(arguments.end(), {"--transcript", std::to_string(transcript.descriptor())});
  std::ranges::copy(prompt_flags.words(), std::back_inserter(arguments));

  const std::optional<StagesFailure> failure = run_stages(arguments, ranks, flags.threads);
  if (!failure) return;
  if (failure->first_stage_was_killed)
    print_rest(flags, inputs, inputs.prompts, transcript, failure->message);
  if (failure->is_bad_input) detail::throw_invalid("{}", failure->message);
  throw std::runtime_error(failure->message);
}

}  // namespace

void run_generate(const GenerateFlags& flags) {
  // The next file or socket to be opened would get the text.
  if (::fcntl(STDOUT_FILENO, F_GETFD) < 0) detail::throw_errno("write to standard output");
  const LaunchedRank launch = launched_rank();
  if (flags.is_conversation() && launch.rank == 0 && ::fcntl(STDIN_FILENO, F_GETFD) < 0) {
    detail::throw_errno("read standard input");
  }
  std::optional<std::vector<Prompt>> texts;
  if (launch.size == 1) {
    texts = read_prompts(flags);
    const bool is_alone =
        flags.stages ? flags.stages == 1 : flags.devices.size() == 1 && !flags.has_plan_file();
    if (!is_alone || flags.tensor_parallel > 1) {
      // Checking here gives one progress bar, and one message for a bad input.
      detail::Progress unwatched;
      const GenerateInputs inputs(flags, fetch_model(flags, unwatched), std::nullopt, texts, unwatched);
      if (inputs.plan.layers.size() > 1 || flags.tensor_parallel > 1)
        return start_stages(flags, inputs, *texts);
    }
  }
  try {
    run_stage(flags, launch.rank, std::move(texts));
  } catch (const Error& error) {
    const std::vector<int>& culprits = error.culprits();
    if (error.code() != ErrorCode::peer_lost || culprits.empty()) throw;
    detail::throw_error(error.code(), "{0} {1} has lost {0} {2}: {3}",
                        flags.tensor_parallel > 1 ? "rank" : "stage", launch.rank,
                        detail::format_list(culprits), error.what());
  }
}

}  // namespace collectives::tools
