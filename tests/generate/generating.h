// Runs generate() on a tiny model.
#pragma once

#include <collectives/testing.h>

#include <numeric>

#include "generate/slow_model.h"
#include "models/generator.h"
#include "models/split.h"

namespace collectives::detail {

struct Generated {
  std::vector<Tokens> tokens;
  std::vector<std::vector<float>> logits;
  GenerationReport report;
};

inline GenerationRequest mixed_request() {
  GenerationRequest request{
      .max_tokens = 12, .ignores_end_tokens = true, .returns_logits = true, .chunk_rows = 16};
  for (const int length : {1, 50, 7, 16, 3}) {
    Tokens& prompt = request.prompts.emplace_back();
    for (int at = 0; at < length; ++at) prompt.push_back((at * 37 + length) % 280);
  }
  return request;
}

inline Generated generate_on(GroupCoordinator group, const LlamaFiles& model, GenerationRequest request,
                             int threads = 1, const std::optional<pipeline::Plan>& plan = {}) {
  Generated made{std::vector<Tokens>(request.prompts.size()), {}, {}};
  made.logits.resize(made.tokens.size());
  request.on_token = [&](const NewToken& token) {
    EXPECT_EQ(token.index, made.tokens[token.sequence].size());
    made.tokens[token.sequence].push_back(token.token);
    std::ranges::copy(token.logits, std::back_inserter(made.logits[token.sequence]));
  };
  made.report = generate(group, model, compute::ComputeDevice("cpu", {threads}),
                         plan ? *plan : plan_even_bytes(model, group.size()), request);
  return made;
}

inline Generated generate_on(const GroupCoordinator& group, const test::SlowModel& slow,
                             const GenerationRequest& request, int threads = 1,
                             const std::optional<pipeline::Plan>& plan = {}) {
  return generate_on(group, LlamaFiles(slow.folder()), request, threads, plan);
}

/// Nothing on the other ranks.
inline std::optional<GroupCoordinator> first_ranks(GroupCoordinator& world, std::size_t count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return world.split_group({ranks});
}

inline GroupCoordinator join_on_cpu() { return init({.device = Device::cpu()}); }
inline GroupCoordinator lone_rank() { return init(0, 1, "127.0.0.1:1", {.device = Device::cpu()}); }

}  // namespace collectives::detail
