#include "models/leader.h"

#include <algorithm>

#include "base/clock.h"

namespace collectives::detail {
namespace {

double seconds_between(TimePoint start, TimePoint end) {
  return std::chrono::duration<double>(end - start).count();
}

}  // namespace

void Leader::answer_prompts() { run(request_.prompts, 0, 0); }

void Leader::answer_turn() {
  const Tokens& prompt = *answers_.open_turn;
  const bool had_ended = answers_.sequences.back().ending != Ending::none;
  const auto shared = static_cast<std::size_t>(std::ranges::mismatch(prompt, cached_).in1 - prompt.begin());
  run({&prompt, 1}, answers_.sequences.size() - 1, std::min(shared, prompt.size() - 1));

  cached_.clear();
  if (const Tokens& added = answers_.sequences.back().tokens; !had_ended && !added.empty()) {
    cached_ = prompt;
    // The last token is never fed back.
    cached_.insert(cached_.end(), added.begin(), added.end() - 1);
  }
  answers_.open_turn.reset();
}

void Leader::run(std::span<const Tokens> prompts, std::size_t first, std::size_t cached_tokens) {
  answers_.sequences.resize(first + prompts.size());
  const std::span own = std::span(answers_.sequences).subspan(first);
  rules_.cached_tokens = cached_tokens;
  Batcher batcher(prompts, rules_, {own.begin(), own.end()});
  const auto keep = [&] { std::ranges::copy(batcher.sequences(), own.begin()); };
  try {
    feed(batcher, first);
  } catch (...) {
    keep();
    throw;
  }
  keep();
  stage_.stop();
}

void Leader::feed(Batcher& batcher, std::size_t first) {
  pipeline::Pipeline& stages = stage_.pipeline();
  pipeline::MicroBatch work;
  TimePoint last_result = Clock::now();
  std::vector<TimePoint> started(rules_.micro_batches);
  const std::size_t earlier_tokens = answers_.prompt.tokens;
  const auto announce_progress = [&] {
    if (request_.on_prompt_progress)
      request_.on_prompt_progress(answers_.prompt.tokens - earlier_tokens, batcher.prompt_rows());
  };
  announce_progress();
  while (!request_.should_stop || !request_.should_stop()) {
    while (Batcher::Flight* flight = batcher.start()) {
      started[flight->lane] = Clock::now();
      write_parameters(flight->batch, work.parameters);
      stages.submit(work, flight->step, flight->lane);
    }
    const Batcher::Flight* flight = batcher.oldest();
    if (flight == nullptr) break;
    const pipeline::Tensors& outputs = stages.next_result().outputs;
    batcher.finish(outputs.empty() ? std::span<std::int32_t>() : outputs.values<std::int32_t>(0));

    const TimePoint now = Clock::now();
    PhaseReport& phase = flight->is_prompt ? answers_.prompt : answers_.decode;
    phase.tokens += flight->batch.tokens.size();
    phase.seconds += seconds_between(std::exchange(last_result, now), now);
    if (flight->is_prompt) {
      announce_progress();
    } else {
      answers_.seconds_between_tokens +=
          seconds_between(started[flight->lane], now) * static_cast<double>(flight->batch.tokens.size());
    }
    announce_tokens(flight->batch, outputs, batcher, first);
  }
}

void Leader::announce_tokens(const Batch& batch, const pipeline::Tensors& outputs, const Batcher& batcher,
                             std::size_t first) const {
  const std::size_t count = batch.output_sequences.size();
  if (count == 0 || !request_.on_token) return;
  const std::span<const float> logits =
      request_.returns_logits ? outputs.values<float>(1) : std::span<float>();
  const std::size_t width = logits.size() / count;
  for (std::size_t row = 0; row < count; ++row) {
    const auto index = static_cast<std::size_t>(batch.output_sequences[row]);
    const Sequence& sequence = batcher.sequences()[index];
    request_.on_token({.sequence = first + index,
                       .index = sequence.tokens.size() - 1,
                       .token = sequence.tokens.back(),
                       .ending = sequence.ending,
                       .logits = logits.subspan(row * width, width)});
  }
}

}  // namespace collectives::detail
