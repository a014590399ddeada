#include "models/generator.h"

#include <algorithm>
#include <bit>

#include "base/clock.h"
#include "base/errors.h"
#include "base/wire.h"
#include "models/llama_stage.h"
#include "models/memory_use.h"
#include "models/together.h"

namespace collectives::detail {
namespace {

/// A profile takes about as long as 4 steps, which is 3% of these.
constexpr std::size_t least_tokens_for_planning = 128;

double seconds_between(TimePoint start, TimePoint end) {
  return std::chrono::duration<double>(end - start).count();
}

LogitsRules choose_rules(const ModelConfig& config, const GenerationRequest& request) {
  LogitsRules rules = config.generation.rules;
  rules.repetition_penalty = request.repetition_penalty.value_or(rules.repetition_penalty);
  for (const std::int32_t token : request.more_end_tokens) {
    // The tokenizer's settings may add tokens that the model lacks.
    if (static_cast<std::size_t>(token) < config.vocabulary_size) rules.end_tokens.push_back(token);
  }
  if (request.ignores_end_tokens) rules.end_tokens.clear();
  return rules;
}

BatchingRules choose_batching(const ModelConfig& config, const Tokens& end_tokens, const pipeline::Plan& plan,
                              const GenerationRequest& request) {
  if (!request.next_prompt) check_prompts(config, request.prompts);
  pipeline::validate(plan);
  if (request.max_tokens == 0 || request.chunk_rows == 0 || request.batch_sequences == 0) {
    throw_invalid("max_tokens, chunk_rows and batch_sequences must each be at least 1");
  }
  return {.max_tokens = request.max_tokens,
          .context_length = config.context_length,
          .end_tokens = end_tokens,
          .micro_batches = static_cast<std::size_t>(plan.micro_batches),
          .chunk_rows = request.chunk_rows,
          .batch_sequences = request.batch_sequences,
          .reaches_stop = request.reaches_stop};
}

BatchLimits conversation_limits(const BatchingRules& rules) {
  return {.rows = std::min(rules.chunk_rows, rules.context_length),
          .output_rows = 1,
          .slots = 1,
          .positions = rules.context_length};
}

DataType default_cache_type(const LlamaFiles& model) {
  const auto is_quantized = [](const StoredLinear& linear) {
    return std::ranges::any_of(linear.weights,
                               [](const auto& matrix) { return matrix.quantization.has_value(); });
  };
  const auto has_quantized = [&](const StoredDecoder& decoder) {
    return is_quantized(decoder.query_key_value) || is_quantized(decoder.attention_output) ||
           is_quantized(decoder.gate_up) || is_quantized(decoder.down);
  };
  return is_quantized(model.output_head) || std::ranges::any_of(model.decoders, has_quantized)
             ? DataType::float16
             : DataType::float32;
}

std::size_t count_tokens(std::span<const Tokens> prompts) {
  std::size_t tokens = 0;
  for (const Tokens& prompt : prompts) tokens += prompt.size();
  return tokens;
}

/// Nothing if the split is to stay as it is.
std::optional<PlanGoal> choose_goal(const GenerationRequest& request, const pipeline::Plan& plan,
                                    const BatchLimits& limits) {
  const std::size_t lanes = std::min<std::size_t>(plan.micro_batches, limits.slots);
  // With one micro-batch the stages take turns, so on equal machines every split is as quick.
  const bool pays = plan.layers.size() > 1 && lanes > 1 && request.max_tokens >= least_tokens_for_planning;
  if (request.planning == Planning::never || (request.planning == Planning::when_it_pays && !pays)) return {};
  const std::size_t mean_prompt =
      count_tokens(request.prompts) / std::max<std::size_t>(request.prompts.size(), 1);
  // A high max_tokens says little about where sequences will end.
  const std::size_t position = mean_prompt + std::min<std::size_t>(request.max_tokens, 256) / 2;
  return PlanGoal{.lanes = static_cast<std::uint32_t>(lanes),
                  .position = static_cast<std::uint32_t>(std::min(position, limits.positions - 1)),
                  .may_fill_memory = request.planning == Planning::always};
}

struct SharedSettings {
  StageSettings stage{};
  bool is_conversation = false;
  std::optional<PlanGoal> goal{};
};

std::string encode_rules(const LogitsRules& rules) {
  return encode(std::bit_cast<std::uint32_t>(rules.repetition_penalty), rules.no_repeat_ngram_size,
                rules.banned_runs, rules.banned_first_tokens, rules.end_tokens, rules.min_length,
                rules.min_new_tokens);
}

LogitsRules decode_rules(WireReader& reader) {
  return {std::bit_cast<float>(reader.get<std::uint32_t>()),
          reader.get<std::size_t>(),
          reader.get<std::vector<Tokens>>(),
          reader.get<Tokens>(),
          reader.get<Tokens>(),
          reader.get<std::size_t>(),
          reader.get<std::size_t>()};
}

std::string encode_limits(const BatchLimits& limits) {
  return encode(limits.rows, limits.output_rows, limits.slots, limits.positions, limits.cache_type);
}

BatchLimits decode_limits(WireReader& reader) {
  return {reader.get<std::size_t>(), reader.get<std::size_t>(), reader.get<std::size_t>(),
          reader.get<std::size_t>(), reader.get<DataType>()};
}

/// Gives every rank the first one's.
SharedSettings share_settings(GroupCoordinator& group, const SharedSettings& own) {
  using SamplingWords = std::array<std::uint64_t, sizeof(Sampling) / sizeof(std::uint64_t)>;
  const std::string message = group.broadcast_bytes(
      encode_limits(own.stage.limits) + encode(std::bit_cast<SamplingWords>(own.stage.sampling)) +
          encode_rules(own.stage.rules) +
          encode(static_cast<char>(own.stage.returns_logits), static_cast<char>(own.is_conversation)) +
          (own.goal ? encode(*own.goal) : ""),
      0);
  WireReader reader(message);
  SharedSettings settings{{decode_limits(reader), std::bit_cast<Sampling>(reader.get<SamplingWords>()),
                           decode_rules(reader), reader.get<char>() != 0},
                          reader.get<char>() != 0};
  if (!reader.done()) settings.goal = reader.get<PlanGoal>();
  return settings;
}

void check_same_files(GroupCoordinator& group, const LlamaFiles& model) {
  if (group.size() == 1) return;
  std::string own;
  fail_together(group, [&](Progress& progress) { own = encode(model.fingerprint(progress)); });
  const std::string first = group.broadcast_bytes(own, 0);
  fail_together(group, [&](Progress&) {
    if (own == first) return;
    throw_invalid("{} has another configuration or other weights than the model of stage 0",
                  model.path.string());
  });
}

/// The first stage's part: it feeds the pipeline, and adds what comes back to the report.
class Leader {
 public:
  Leader(pipeline::Pipeline& stages, const GenerationRequest& request, GenerationReport& report)
      : stages_(stages), request_(request), report_(report) {}

  /// The batcher has `prompt_tokens` to send.
  void run(Batcher& batcher, std::size_t prompt_tokens) {
    pipeline::MicroBatch work;
    TimePoint last_result = Clock::now();
    std::vector<TimePoint> started(report_.micro_batches);
    const std::size_t earlier_tokens = report_.prompt.tokens;
    const auto announce_progress = [&] {
      if (request_.on_prompt_progress)
        request_.on_prompt_progress(report_.prompt.tokens - earlier_tokens, prompt_tokens);
    };
    announce_progress();
    while (!request_.should_stop || !request_.should_stop()) {
      while (Batcher::Flight* flight = batcher.start()) {
        started[flight->lane] = Clock::now();
        write_parameters(flight->batch, work.parameters);
        stages_.submit(work, flight->step, flight->lane);
      }
      const Batcher::Flight* flight = batcher.oldest();
      if (flight == nullptr) break;
      const pipeline::Tensors& outputs = stages_.next_result().outputs;
      batcher.finish(outputs.empty() ? std::span<std::int32_t>() : outputs.values<std::int32_t>(0));

      const TimePoint now = Clock::now();
      PhaseReport& phase = flight->is_prompt ? report_.prompt : report_.decode;
      phase.tokens += flight->batch.tokens.size();
      phase.seconds += seconds_between(std::exchange(last_result, now), now);
      if (flight->is_prompt) {
        announce_progress();
      } else {
        between_tokens_ +=
            seconds_between(started[flight->lane], now) * static_cast<double>(flight->batch.tokens.size());
      }
      announce_tokens(flight->batch, outputs, batcher);
    }
    stages_.stop();
    std::ranges::copy(batcher.sequences(), std::back_inserter(report_.sequences));
    if (report_.decode.tokens > 0)
      report_.step_seconds = between_tokens_ / static_cast<double>(report_.decode.tokens);
  }

  /// One turn of a conversation.
  void answer(const Tokens& prompt, BatchingRules batching, const LogitsRules& rules) {
    // These rules count from a prompt's end, which the last stage learns only of a prompt that it sees whole.
    if (rules.min_new_tokens > 0 || !rules.banned_first_tokens.empty()) cached_.clear();
    const auto shared = static_cast<std::size_t>(std::ranges::mismatch(prompt, cached_).in1 - prompt.begin());
    batching.cached_tokens = std::min(shared, prompt.size() - 1);
    Batcher batcher({&prompt, 1}, batching);
    run(batcher, prompt.size() - batching.cached_tokens);

    cached_.clear();
    const Tokens& added = report_.sequences.back().tokens;
    if (added.empty()) return;
    cached_ = prompt;
    // The last token is never fed back.
    cached_.insert(cached_.end(), added.begin(), added.end() - 1);
  }

 private:
  void announce_tokens(const Batch& batch, const pipeline::Tensors& outputs, const Batcher& batcher) const {
    const std::size_t count = batch.output_sequences.size();
    if (count == 0 || !request_.on_token) return;
    const std::span<const float> logits =
        request_.returns_logits ? outputs.values<float>(1) : std::span<float>();
    const std::size_t width = logits.size() / count;
    for (std::size_t row = 0; row < count; ++row) {
      const auto index = static_cast<std::size_t>(batch.output_sequences[row]);
      const Sequence& sequence = batcher.sequences()[index];
      request_.on_token({.sequence = report_.sequences.size() + index,
                         .index = sequence.tokens.size() - 1,
                         .token = sequence.tokens.back(),
                         .ending = sequence.ending,
                         .logits = logits.subspan(row * width, width)});
    }
  }

  pipeline::Pipeline& stages_;
  const GenerationRequest& request_;
  GenerationReport& report_;
  double between_tokens_ = 0;
  /// The tokens of a conversation whose keys and values the stages hold.
  Tokens cached_;
};

/// Every rank learns whether there is another turn. Only the first gets its prompt.
bool await_turn(GroupCoordinator& group, const ModelConfig& config, const GenerationRequest& request,
                std::optional<Tokens>& prompt) {
  fail_together(group, [&](Progress& progress) {
    if (!group.is_first_rank()) return;
    prompt = request.next_prompt(progress);
    if (prompt) check_prompts(config, {&*prompt, 1});
  });
  return !group.broadcast_bytes(prompt ? "more" : "", 0).empty();
}

std::vector<StageReport> gather_stages(GroupCoordinator& group, const LlamaFiles& model,
                                       const compute::ComputeDevice& device, const pipeline::Plan& plan,
                                       const std::vector<pipeline::StageStatistics>& times) {
  std::vector<StageReport> stages;
  std::size_t next_layer = 0;
  for (const std::string& message :
       group.all_gather_bytes(encode(device.description(), peak_resident_bytes()))) {
    WireReader reader(message);
    StageReport stage{.device = reader.get<std::string>(),
                      .layers = plan.layers[stages.size()].front(),
                      .times = times[stages.size()],
                      .peak_memory_bytes = reader.get<std::size_t>()};
    for (int left = stage.layers; left > 0; --left)
      stage.weight_bytes += model.decoders[next_layer++].matrix_bytes();
    stages.push_back(std::move(stage));
  }
  stages.back().weight_bytes += model.output_head.weights.front().size_bytes();
  return stages;
}

}  // namespace

void check_prompts(const ModelConfig& config, std::span<const Tokens> prompts) {
  if (prompts.empty()) throw_invalid("there is no prompt");
  for (std::size_t number = 1; const Tokens& prompt : prompts) {
    if (prompt.empty()) throw_invalid("prompt {} has no tokens, but needs at least one", number);
    if (prompt.size() > config.context_length) {
      throw_invalid("prompt {} has {} tokens, but {} is {} in {}", number, prompt.size(),
                    config.context_source, config.context_length, config.path);
    }
    for (const std::int32_t token : prompt) {
      if (token < 0 || static_cast<std::size_t>(token) >= config.vocabulary_size) {
        throw_invalid("prompt {} has token {}, but vocab_size is {} in {}", number, token,
                      config.vocabulary_size, config.path);
      }
    }
    ++number;
  }
}

GenerationReport generate(GroupCoordinator& group, const LlamaFiles& model,
                          const compute::ComputeDevice& device, const pipeline::Plan& plan,
                          const GenerationRequest& request) {
  std::optional<Batcher> batcher;
  BatchingRules batching;
  SharedSettings settings;
  fail_together(group, [&](Progress&) {
    if (!group.is_first_rank()) return;
    const LogitsRules rules = choose_rules(model.config, request);
    batching = choose_batching(model.config, rules.end_tokens, plan, request);
    BatchLimits limits = request.next_prompt ? conversation_limits(batching)
                                             : batcher.emplace(request.prompts, batching).limits();
    limits.cache_type = request.cache_type.value_or(default_cache_type(model));
    settings = {{limits, request.sampling, rules, request.returns_logits},
                request.next_prompt != nullptr,
                choose_goal(request, plan, limits)};
  });
  settings = share_settings(group, settings);
  check_same_files(group, model);
  LlamaStage stage(group, model, device, settings.stage);
  stage.load(plan);

  GenerationReport report;
  report.micro_batches = plan.micro_batches;
  pipeline::Plan chosen = plan;
  if (settings.goal) {
    const TimePoint start = Clock::now();
    MeasuredPlan measured =
        profile_and_plan(group, model, stage, plan, *settings.goal, request.profile_clock);
    chosen = std::move(measured.plan);
    stage.load(chosen);
    report.forecast = std::move(measured.forecast);
    report.profile_seconds = seconds_between(start, Clock::now());
  }

  pipeline::Pipeline& stages = stage.start(request.records.value_or(device.device().is_cuda()));
  Leader leader(stages, request, report);
  if (settings.is_conversation) {
    for (std::optional<Tokens> prompt; await_turn(group, model.config, request, prompt);) {
      prompt ? leader.answer(*prompt, batching, settings.stage.rules) : stages.serve();
    }
  } else {
    batcher ? leader.run(*batcher, count_tokens(request.prompts)) : stages.serve();
  }
  report.stages = gather_stages(group, model, device, chosen, stages.gather_statistics());
  return report;
}

}  // namespace collectives::detail
