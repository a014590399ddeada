// Starts the stages of `collectives generate`, and is each of them.
#include <collectives/init.h>
#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>

#include "base/config.h"
#include "base/errors.h"
#include "base/limits.h"
#include "base/text.h"
#include "base/thread.h"
#include "base/wire.h"
#include "command/flags.h"
#include "command/output.h"
#include "command/program.h"
#include "command/prompts.h"
#include "cuda/runtime.h"
#include "models/files/hub.h"
#include "models/memory_use.h"
#include "models/split.h"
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

bool has_plan_file(const GenerateFlags& flags) {
  return !flags.plan.empty() && flags.plan != "auto" && flags.plan != "even";
}

/// `ranks` is the size of the job, if it has been started.
pipeline::Plan first_plan(const GenerateFlags& flags, const detail::LlamaFiles& model,
                          std::optional<int> ranks, std::vector<std::string>& notes) {
  if (ranks && flags.stages && ranks != flags.stages) {
    detail::throw_invalid("--stages is {}, but the launcher started {} ranks", *flags.stages, *ranks);
  }
  const std::optional<int> wanted = ranks ? ranks : flags.stages;
  const int stages = wanted.value_or(static_cast<int>(flags.devices.size()));
  pipeline::Plan plan = has_plan_file(flags)   ? detail::plan_from_file(model, flags.plan, notes)
                        : flags.plan == "even" ? detail::plan_even_layers(model, stages)
                                               : detail::plan_even_bytes(model, stages);
  if (wanted && std::ssize(plan.layers) != stages) {
    detail::throw_invalid("{}: \"stages\" has {} entries, but the job has {} stages", flags.plan,
                          plan.layers.size(), stages);
  }
  if (flags.devices.size() > 1 && flags.devices.size() != plan.layers.size()) {
    detail::throw_invalid("--device has {} entries, but must have 1 or one for each of the {} stages",
                          flags.devices.size(), plan.layers.size());
  }
  plan.micro_batches = flags.micro_batches.value_or(plan.micro_batches);
  return plan;
}

/// Decoding is greedy unless a flag asks for sampling. The model's settings then fill in the other flags.
detail::Sampling choose_sampling(const DecodingFlags& flags, const detail::GenerationConfig& model,
                                 std::vector<std::string>& notes) {
  std::vector<const char*> given;
  if (flags.top_k) given.push_back("--top-k");
  if (flags.top_p) given.push_back("--top-p");
  if (flags.seed) given.push_back("--seed");
  if (flags.temperature == 0) {
    for (const char* flag : given) {
      notes.push_back(fmt::format("{} has no effect, since --temperature 0 is greedy", flag));
    }
    return {};
  }
  if (!flags.temperature && given.empty()) {
    if (model.do_sample)
      notes.emplace_back("decoding is greedy; give --seed to sample with the model's settings");
    return {};
  }
  if (!model.sampling_refusal.empty()) detail::throw_invalid("{}", model.sampling_refusal);
  return {.temperature = flags.temperature.value_or(model.temperature > 0 ? model.temperature : 1),
          .top_k = flags.top_k.value_or(model.top_k),
          .top_p = flags.top_p.value_or(model.top_p),
          .min_p = model.min_p,
          .seed = flags.seed.value_or(0)};
}

std::vector<detail::Tokens> encode_prompts(const std::vector<Prompt>& texts,
                                           const detail::Tokenizer& tokenizer) {
  std::vector<detail::Tokens> prompts;
  for (const Prompt& prompt : texts) {
    const std::string name = fmt::format("prompt {} ({})", prompts.size() + 1, prompt.source);
    if (prompt.text.empty()) detail::throw_invalid("{} is empty", name);
    try {
      prompts.push_back(tokenizer.encode(prompt.text));
    } catch (const Error& error) {
      detail::throw_error(error.code(), "{}: {}", name, error.what());
    }
  }
  return prompts;
}

std::filesystem::path fetch_model(const std::string& name, detail::Progress& progress) {
  // A download that stalls ends by itself.
  progress.excuse();
  std::filesystem::path folder = detail::locate_model(name, detail::HubOptions::from_environment());
  progress.advance();
  return folder;
}

/// All that can be checked without loading a weight. Only the first stage has `texts`.
struct GenerateInputs {
  GenerateInputs(const GenerateFlags& flags, std::optional<int> ranks, const std::vector<Prompt>& texts,
                 detail::Progress& progress)
      : folder(fetch_model(flags.model, progress)),
        model(folder),
        plan(first_plan(flags, model, ranks, notes)) {
    if (texts.empty()) return;
    sampling = choose_sampling(flags.decoding, model.config.generation, notes);
    progress.advance();
    tokenizer.emplace(folder);
    if (tokenizer->size() > model.config.vocabulary_size) {
      detail::throw_invalid("{} has ids up to {}, but vocab_size is {} in {}",
                            (folder / "tokenizer.json").string(), tokenizer->size() - 1,
                            model.config.vocabulary_size, model.config.path);
    }
    prompts = encode_prompts(texts, *tokenizer);
    detail::check_prompts(model.config, prompts);
    // What parsing the tokenizer left free would otherwise stay resident beside the weights.
    ::malloc_trim(0);
  }

  std::filesystem::path folder;
  detail::LlamaFiles model;
  std::vector<std::string> notes;
  pipeline::Plan plan;
  detail::Sampling sampling;
  std::optional<detail::Tokenizer> tokenizer;
  std::vector<detail::Tokens> prompts;
};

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
void print_rest(const GenerateFlags& flags, const GenerateInputs& inputs, Transcript& transcript,
                std::string_view error) {
  const std::vector<detail::NewToken> tokens = transcript.tokens();
  if (tokens.empty()) return;
  StandardOutput output(transcript);
  if (!flags.json) {
    TextPrinter printer(*inputs.tokenizer, inputs.prompts.size(), output);
    for (const detail::NewToken& token : tokens) printer.add(token);
    printer.finish();
  } else if (transcript.printed_bytes() == 0) {
    output.write(format_failure_json(error, tokens, inputs.prompts, *inputs.tokenizer));
  }
}

/// The first stage's dealings with the user.
class GenerateSession {
 public:
  GenerateSession(const GenerateFlags& flags, const GenerateInputs& inputs)
      : flags_(flags),
        inputs_(inputs),
        transcript_(flags.transcript ? Transcript(*flags.transcript) : Transcript()),
        output_(transcript_) {
    const detail::ModelConfig& config = inputs.model.config;
    std::ranges::for_each(inputs.notes, say);
    const std::size_t most_tokens = std::min(flags.max_tokens, config.context_length);
    if (!flags.json) printer_.emplace(*inputs.tokenizer, inputs.prompts.size(), most_tokens, output_);
    if (!flags.logits_file.empty()) {
      logits_.emplace(flags.logits_file, inputs.prompts.size(), most_tokens, config.vocabulary_size);
    }
  }

  void attach(detail::GenerationRequest& request) {
    request.prompts = inputs_.prompts;
    request.sampling = inputs_.sampling;
    request.returns_logits = logits_.has_value();
    request.should_stop = [this] { return was_interrupted || output_.has_failed(); };
    request.on_token = [this](const detail::NewToken& token) {
      if (!std::exchange(has_text_, true)) catch_termination();
      transcript_.add(token);
      if (printer_) printer_->add(token);
      if (logits_) logits_->add(token);
    };
  }

  void finish(const GenerateOutcome& outcome) {
    if (printer_) {
      printer_->finish();
    } else {
      output_.write(format_generation_json(outcome, inputs_.prompts, *inputs_.tokenizer));
    }
    for (std::size_t number = 1; const detail::Sequence& sequence : outcome.report.sequences) {
      if (sequence.ending == detail::Ending::context_length) {
        say(fmt::format("prompt {} filled the context after {} new tokens ({} is {})", number,
                        sequence.tokens.size(), inputs_.model.config.context_source,
                        inputs_.model.config.context_length));
      }
      ++number;
    }
    {
      const detail::SigpipeGuard guard;
      (void)std::fputs(format_generation_table(outcome.report).c_str(), stderr);
    }
    if (was_interrupted) throw std::runtime_error("interrupted");
    output_.check();
  }

  void fail(std::string_view error) {
    if (printer_) {
      printer_->finish();
    } else {
      print_rest(flags_, inputs_, transcript_, error);
    }
  }

 private:
  const GenerateFlags& flags_;
  const GenerateInputs& inputs_;
  Transcript transcript_;
  bool has_text_ = false;
  StandardOutput output_;
  std::optional<BackgroundPrinter> printer_;
  std::optional<LogitsFile> logits_;
};

/// Without `texts`, the first stage reads them.
void run_stage(const GenerateFlags& flags, int rank, std::vector<Prompt> texts) {
  // A list of the wrong length is refused below, on every rank.
  const StageDevice& wanted = flags.devices[static_cast<std::size_t>(rank) % flags.devices.size()];
  GroupCoordinator world = join_with(wanted);
  const int cores = share_of_cores(world);
  std::vector<std::uint64_t> idle_memory(static_cast<std::size_t>(world.size()));
  world.all_gather(std::array<std::uint64_t, 1>{detail::peak_resident_bytes()}, idle_memory);

  std::optional<compute::ComputeDevice> device;
  std::optional<GenerateInputs> inputs;
  std::optional<GenerateSession> session;
  detail::GenerationRequest request{.max_tokens = flags.max_tokens,
                                    .ignores_end_tokens = flags.ignore_eos,
                                    .repetition_penalty = flags.decoding.repetition_penalty,
                                    .planning = flags.plan.empty()     ? detail::Planning::when_it_pays
                                                : flags.plan == "auto" ? detail::Planning::always
                                                                       : detail::Planning::never};
  detail::fail_together(world, [&](detail::Progress& progress) {
    if (world.is_first_rank() && texts.empty()) {
      progress.excuse();
      texts = read_prompts(flags);
      progress.advance();
    }
    device = open_stage_device(wanted, world.device(), flags.threads.value_or(cores));
    inputs.emplace(flags, world.size(), texts, progress);
    if (world.is_first_rank()) session.emplace(flags, *inputs).attach(request);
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
  if (session) session->finish({report, idle_memory});
}

void start_stages(const GenerateFlags& flags, const GenerateInputs& inputs,
                  const std::vector<Prompt>& texts) {
  const auto stages = static_cast<int>(inputs.plan.layers.size());
  Transcript transcript;
  const PromptFlags prompt_flags(texts);
  std::vector<std::string> arguments = flags.arguments;
  arguments.insert(arguments.end(), {"--transcript", std::to_string(transcript.descriptor())});
  std::ranges::copy(prompt_flags.words(), std::back_inserter(arguments));

  const std::optional<StagesFailure> failure = run_stages(arguments, stages, flags.threads);
  if (!failure) return;
  if (failure->first_stage_was_killed) print_rest(flags, inputs, transcript, failure->message);
  if (failure->is_bad_input) detail::throw_invalid("{}", failure->message);
  throw std::runtime_error(failure->message);
}

}  // namespace

void run_generate(const GenerateFlags& flags) {
  // The next file or socket to be opened would get the text.
  if (::fcntl(STDOUT_FILENO, F_GETFD) < 0) detail::throw_errno("write to standard output");
  const LaunchedRank launch = launched_rank();
  std::vector<Prompt> texts;
  if (launch.size == 1) {
    texts = read_prompts(flags);
    const bool is_alone =
        flags.stages ? flags.stages == 1 : flags.devices.size() == 1 && !has_plan_file(flags);
    if (!is_alone) {
      // Checking here gives one progress bar, and one message for a bad input.
      detail::Progress unwatched;
      const GenerateInputs inputs(flags, std::nullopt, texts, unwatched);
      if (inputs.plan.layers.size() > 1) return start_stages(flags, inputs, texts);
    }
  }
  try {
    run_stage(flags, launch.rank, std::move(texts));
  } catch (const Error& error) {
    const std::vector<int>& culprits = error.culprits();
    if (error.code() != ErrorCode::peer_lost || culprits.empty()) throw;
    detail::throw_error(error.code(), "stage {} has lost stage {}: {}", launch.rank,
                        detail::format_list(culprits), error.what());
  }
}

}  // namespace collectives::tools
