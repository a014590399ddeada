// Continues prompts with a model whose layers are spread over the ranks of a group.
#pragma once

#include <collectives/compute.h>
#include <collectives/pipeline.h>

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/batcher.h"
#include "models/llama_files.h"
#include "models/profile.h"
#include "models/sampler.h"

namespace collectives::detail {

struct NewToken {
  /// In a conversation, the turn.
  std::size_t sequence = 0;
  /// Among the sequence's new tokens.
  std::size_t index = 0;
  std::int32_t token = 0;
  Ending ending = Ending::none;
  /// Before the LogitsRules, with GenerationRequest::returns_logits.
  std::span<const float> logits{};
};

/// Whether to time the stages under the plan that was given, and then move layers between them. That needs a
/// decoder layer on each. Stages of several ranks are never timed.
enum class Planning { never, when_it_pays, always };

/// Only the first rank's is read, except for those from `records` on.
struct GenerationRequest {
  std::vector<Tokens> prompts{};
  /// Replaces `prompts` with a conversation. It gives each turn's whole prompt once the model is loaded and
  /// the turn before has ended, or nothing after the last. What a prompt shares with the turn before is not
  /// computed again.
  std::function<std::optional<Tokens>(Progress&)> next_prompt{};
  std::size_t max_tokens = 128;
  /// These end a sequence, as the model's own do.
  Tokens more_end_tokens{};
  bool ignores_end_tokens = false;
  Sampling sampling{};
  /// Replaces the model's. Its other LogitsRules always apply.
  std::optional<float> repetition_penalty{};
  bool returns_logits = false;
  /// float32 or float16. The default is float16 if a matrix is quantised.
  std::optional<DataType> cache_type{};
  Planning planning = Planning::never;
  /// Whether to pass the plan through fit_plan() before anything is loaded.
  bool fits_plan = false;

  /// See BatchingRules.
  std::function<bool(std::size_t sequence, std::int32_t token)> reaches_stop{};
  std::function<void(const NewToken&)> on_token{};
  /// Told how many of the prompts' tokens have been computed, at the start and after each micro-batch of
  /// them.
  std::function<void(std::size_t done, std::size_t total)> on_prompt_progress{};
  /// Asked after each micro-batch. The sequences that it cuts short have no ending.
  std::function<bool()> should_stop{};

  /// See BatchingRules. The CPU's products work in blocks of 96 rows.
  std::size_t chunk_rows = 96;
  std::size_t batch_sequences = 32;
  /// Whether decode steps replay a recording. By default they do on a GPU; a CPU would gain nothing, and
  /// lose the layers' spans in the trace.
  std::optional<bool> records{};
  std::function<TimePoint()> profile_clock = Clock::now;
  /// For the report.
  std::size_t idle_memory_bytes = 0;
};

struct PhaseReport {
  std::size_t tokens = 0;
  double seconds = 0;

  double tokens_per_second() const noexcept {
    return tokens == 0 ? 0 : static_cast<double>(tokens) / seconds;
  }
};

struct RankUsage {
  std::string device;
  /// Of the matrices, all of which a decode step reads.
  std::size_t weight_bytes = 0;
  /// The process's resident memory on the host, before it read anything of the model and at its highest.
  std::size_t idle_memory_bytes = 0;
  std::size_t peak_memory_bytes = 0;
};

struct StageReport {
  int layers = 0;
  /// Of its leading rank, which is busy in the stage's own collectives too.
  pipeline::StageStatistics times{};
  std::vector<RankUsage> ranks{};
};

/// What the first rank has made so far. A generate() that throws leaves it fit for another to go on from.
struct Answers {
  /// By prompt, or by turn. Those that have not begun may be missing.
  std::vector<Sequence> sequences;
  /// The prompt of the turn that is being answered, which is the last of the sequences.
  std::optional<Tokens> open_turn;
  PhaseReport prompt;
  PhaseReport decode;
  /// The sum of the times from one token of a sequence to its next.
  double seconds_between_tokens = 0;
};

struct GenerationReport {
  // These are the first rank's alone. The time from one result to the next counts for the later one's phase,
  // and each sequence's first new token comes with its prompt.
  std::vector<Sequence> sequences;
  PhaseReport prompt;
  PhaseReport decode;
  /// The mean time from one token of a sequence to its next.
  double step_seconds = 0;

  /// Set if the stages were profiled.
  std::optional<Forecast> forecast;
  /// With planning and moving layers.
  double profile_seconds = 0;

  int micro_batches = 0;
  std::vector<StageReport> stages;
  /// For the caller to fill in.
  std::vector<int> lost_ranks;
};

/// Throws invalid_argument if a prompt is empty, longer than the context, or has a token beyond the model's.
void check_prompts(const ModelConfig& config, std::span<const Tokens> prompts);

/// Every rank calls this with the same model, and a device that is the CPU or the group's. The plan's stages
/// each take an equal number of adjacent ranks. A bad request is invalid_argument on every rank.
///
/// With `so_far`, the first rank goes on from there. The keys and values of its tokens are computed again,
/// and the request's callbacks hear only of the tokens that follow.
GenerationReport generate(GroupCoordinator& group, const LlamaFiles& model,
                          const compute::ComputeDevice& device, const pipeline::Plan& plan,
                          const GenerationRequest& request, Answers* so_far = nullptr);

}  // namespace collectives::detail
