#include "models/generator.h"

#include <bit>
#include <fstream>

#include "core/clock.h"
#include "core/errors.h"
#include "core/wire.h"
#include "models/llama_stage.h"
#include "models/together.h"

namespace collectives::detail {
namespace {

Batcher make_batcher(const ModelConfig& config, const pipeline::Plan& plan,
                     const GenerationRequest& request) {
  check_prompts(config, request.prompts);
  pipeline::validate(plan);
  if (request.max_tokens == 0 || request.chunk_rows == 0 || request.batch_sequences == 0) {
    throw_invalid("max_tokens, chunk_rows and batch_sequences must each be at least 1");
  }
  return {request.prompts,
          {.max_tokens = request.max_tokens,
           .context_length = config.context_length,
           .end_tokens = request.ignores_end_tokens ? Tokens() : config.end_tokens,
           .micro_batches = static_cast<std::size_t>(plan.micro_batches),
           .chunk_rows = request.chunk_rows,
           .batch_sequences = request.batch_sequences}};
}

/// Gives every rank the first one's settings, and makes sure that they have the same model.
StageSettings share_settings(GroupCoordinator& group, const LlamaFiles& model, const StageSettings& own) {
  using SamplingWords = std::array<std::uint64_t, sizeof(Sampling) / sizeof(std::uint64_t)>;
  const std::string message =
      group.broadcast_bytes(encode(own.limits, std::bit_cast<SamplingWords>(own.sampling),
                                   static_cast<char>(own.returns_logits), model.fingerprint()),
                            0);
  WireReader reader(message);
  const StageSettings settings{reader.get<BatchLimits>(),
                               std::bit_cast<Sampling>(reader.get<SamplingWords>()), reader.get<char>() != 0};
  fail_together(group, [&] {
    if (reader.get<std::uint64_t>() != model.fingerprint()) {
      throw_invalid("{} describes another model than stage 0 has", model.config.path);
    }
  });
  return settings;
}

void announce_tokens(const Batch& batch, const pipeline::Tensors& outputs, const Batcher& batcher,
                     const GenerationRequest& request) {
  const std::size_t count = batch.output_sequences.size();
  if (count == 0 || !request.on_token) return;
  const std::span<const float> logits =
      request.returns_logits ? outputs.values<float>(1) : std::span<float>();
  const std::size_t width = logits.size() / count;
  for (std::size_t row = 0; row < count; ++row) {
    const auto index = static_cast<std::size_t>(batch.output_sequences[row]);
    const Sequence& sequence = batcher.sequences()[index];
    request.on_token({.sequence = index,
                      .index = sequence.tokens.size() - 1,
                      .token = sequence.tokens.back(),
                      .ending = sequence.ending,
                      .logits = logits.subspan(row * width, width)});
  }
}

void lead_generation(pipeline::Pipeline& stages, Batcher& batcher, const GenerationRequest& request,
                     GenerationReport& report) {
  pipeline::MicroBatch work;
  TimePoint last_result = Clock::now();
  while (!request.should_stop || !request.should_stop()) {
    while (Batcher::Flight* flight = batcher.start()) {
      write_parameters(flight->batch, work.parameters);
      stages.submit(work, flight->step, flight->lane);
    }
    const Batcher::Flight* flight = batcher.oldest();
    if (flight == nullptr) break;
    const pipeline::Tensors& outputs = stages.next_result().outputs;
    batcher.finish(outputs.empty() ? std::span<std::int32_t>() : outputs.values<std::int32_t>(0));

    const TimePoint now = Clock::now();
    PhaseReport& phase = flight->is_prompt ? report.prompt : report.decode;
    phase.tokens += flight->batch.tokens.size();
    phase.seconds += std::chrono::duration<double>(now - std::exchange(last_result, now)).count();
    announce_tokens(flight->batch, outputs, batcher, request);
  }
  stages.stop();
  report.sequences = batcher.sequences();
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
      throw_invalid("prompt {} has {} tokens, but max_position_embeddings is {} in {}", number, prompt.size(),
                    config.context_length, config.path);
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
  fail_together(group, [&] {
    if (group.is_first_rank()) batcher.emplace(make_batcher(model.config, plan, request));
  });
  const StageSettings settings = share_settings(
      group, model, {batcher ? batcher->limits() : BatchLimits(), request.sampling, request.returns_logits});
  LlamaStage stage(group, model, device, plan, settings, request.records.value_or(device.device().is_cuda()));

  GenerationReport report;
  report.micro_batches = plan.micro_batches;
  if (batcher) {
    lead_generation(stage.pipeline(), *batcher, request, report);
  } else {
    stage.pipeline().serve();
  }
  report.stages = gather_stages(group, model, device, plan, stage.pipeline().gather_statistics());
  return report;
}

std::size_t peak_resident_bytes() {
  // getrusage() would also count what the process held before it executed this program.
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  std::size_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

}  // namespace collectives::detail
