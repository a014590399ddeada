#include "models/generator.h"

#include <algorithm>
#include <bit>

#include "base/clock.h"
#include "base/errors.h"
#include "base/wire.h"
#include "models/leader.h"
#include "models/memory_use.h"
#include "models/split.h"
#include "models/together.h"

namespace collectives::detail {
namespace {

/// A profile takes about as long as 4 steps, which is 3% of these.
constexpr std::size_t least_tokens_for_planning = 128;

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
  pipeline::Plan plan{};
  bool is_conversation = false;
  bool fits_plan = false;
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
          encode(static_cast<char>(own.stage.returns_logits), own.plan.layers, own.plan.micro_batches,
                 static_cast<char>(own.is_conversation), static_cast<char>(own.fits_plan)) +
          (own.goal ? encode(*own.goal) : ""),
      0);
  WireReader reader(message);
  SharedSettings settings{
      {decode_limits(reader), std::bit_cast<Sampling>(reader.get<SamplingWords>()), decode_rules(reader),
       reader.get<char>() != 0},
      {.layers = reader.get<std::vector<std::vector<int>>>(), .micro_batches = reader.get<int>()},
      reader.get<char>() != 0,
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
    throw_invalid("{} has another configuration or other weights than the model of rank 0",
                  model.path.string());
  });
}

/// Every rank learns whether there is another turn. The first has its prompt in Answers::open_turn.
bool await_turn(GroupCoordinator& group, const ModelConfig& config, const GenerationRequest& request,
                Answers& answers) {
  fail_together(group, [&](Progress& progress) {
    if (!group.is_first_rank()) return;
    if (!answers.open_turn) {
      answers.open_turn = request.next_prompt(progress);
      if (!answers.open_turn) return;
      answers.sequences.emplace_back();
    }
    check_prompts(config, {&*answers.open_turn, 1});
  });
  return !group.broadcast_bytes(answers.open_turn ? "more" : "", 0).empty();
}

std::vector<StageReport> gather_stages(GroupCoordinator& group, const LlamaFiles& model, LlamaStage& stage,
                                       const pipeline::Plan& plan, std::size_t idle_memory_bytes) {
  const std::size_t stage_ranks = group.size() / plan.layers.size();
  const Workspace& space = stage.workspace();
  const std::size_t weight_bytes = MemoryUse{model, space.share}.of_stage(plan, group.rank() / stage_ranks);
  const std::string own = encode(stage.statistics(), space.device.description(), weight_bytes,
                                 idle_memory_bytes, peak_resident_bytes());
  std::vector<StageReport> stages;
  for (std::size_t rank = 0; const std::string& message : group.all_gather_bytes(own)) {
    WireReader reader(message);
    const auto times = reader.get<pipeline::StageStatistics>();
    if (rank++ % stage_ranks == 0) stages.push_back({plan.layers[stages.size()].front(), times});
    stages.back().ranks.push_back({reader.get<std::string>(), reader.get<std::size_t>(),
                                   reader.get<std::size_t>(), reader.get<std::size_t>()});
  }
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
                          const GenerationRequest& request, Answers* so_far) {
  Answers fresh;
  Answers& answers = so_far != nullptr ? *so_far : fresh;
  BatchingRules batching;
  SharedSettings settings;
  fail_together(group, [&](Progress&) {
    if (!group.is_first_rank()) return;
    const LogitsRules rules = choose_rules(model.config, request);
    batching = choose_batching(model.config, rules.end_tokens, plan, request);
    if (group.size() % plan.layers.size() != 0) {
      throw_invalid("{} ranks cannot be divided evenly among {} stages", group.size(), plan.layers.size());
    }
    BatchLimits limits = request.next_prompt ? conversation_limits(batching)
                                             : Batcher(request.prompts, batching, answers.sequences).limits();
    limits.cache_type = request.cache_type.value_or(default_cache_type(model));
    settings = {{limits, request.sampling, rules, request.returns_logits},
                plan,
                request.next_prompt != nullptr,
                request.fits_plan};
    if (std::ssize(plan.layers) == group.size()) settings.goal = choose_goal(request, plan, limits);
  });
  settings = share_settings(group, settings);
  check_same_files(group, model);
  pipeline::Plan& chosen = settings.plan;
  if (settings.fits_plan)
    chosen = fit_plan(model, chosen, gather_rooms(group, device.device()), settings.stage.limits);
  LlamaStage stage(group, group.size() / static_cast<int>(chosen.layers.size()), model, device,
                   settings.stage);
  stage.load(chosen);

  GenerationReport report;
  if (settings.goal) {
    const TimePoint start = Clock::now();
    MeasuredPlan measured =
        profile_and_plan(group, model, stage, chosen, *settings.goal, request.profile_clock);
    chosen = std::move(measured.plan);
    stage.load(chosen);
    report.forecast = std::move(measured.forecast);
    report.profile_seconds = std::chrono::duration<double>(Clock::now() - start).count();
  }

  stage.start(request.records.value_or(device.device().is_cuda()));
  Leader leader(stage, request, batching, answers);
  if (settings.is_conversation) {
    while (await_turn(group, model.config, request, answers)) {
      group.is_first_rank() ? leader.answer_turn() : stage.serve();
    }
  } else {
    group.is_first_rank() ? leader.answer_prompts() : stage.serve();
  }
  report.stages = gather_stages(group, model, stage, chosen, request.idle_memory_bytes);
  report.micro_batches = chosen.micro_batches;
  report.sequences = answers.sequences;
  report.prompt = answers.prompt;
  report.decode = answers.decode;
  if (answers.decode.tokens > 0)
    report.step_seconds = answers.seconds_between_tokens / static_cast<double>(answers.decode.tokens);
  return report;
}

}  // namespace collectives::detail
