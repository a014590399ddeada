// Sampling, batching and splitting, each alone.
#include <gtest/gtest.h>

#include <cmath>
#include <deque>
#include <random>

#include "base/errors.h"
#include "base/hash.h"
#include "generate/slow_model.h"
#include "models/batcher.h"
#include "models/sampler.h"
#include "models/split.h"

namespace collectives::detail {
namespace {

/// The tokens' probabilities at temperature 1 are 0.1, 0.4, 0.2, 0.3 and 0.
void expect_frequencies(const Sampling& sampling, const std::vector<double>& weights) {
  const std::vector<float> logits = {std::log(1.F), std::log(4.F), std::log(2.F), std::log(3.F), -INFINITY};
  constexpr int draws = 20000;
  Sampler sampler(sampling, logits.size());
  std::vector<int> counts(logits.size());
  for (int draw = 0; draw < draws; ++draw) ++counts.at(sampler.draw(logits, draw % 100, draw / 100));
  double total = 0;
  for (const double weight : weights) total += weight;
  for (std::size_t token = 0; token < counts.size(); ++token) {
    const double chance = weights[token] / total;
    EXPECT_NEAR(counts[token], draws * chance, 4 * std::sqrt(draws * chance * (1 - chance)))
        << "token " << token;
  }
}

TEST(Sampler, DrawsFromTheDistributionThatItsSettingsLeave) {
  expect_frequencies({.temperature = 1}, {1, 4, 2, 3, 0});
  expect_frequencies({.temperature = 0.5}, {1, 16, 4, 9, 0});
  expect_frequencies({.temperature = 1e-300}, {0, 1, 0, 0, 0});
  expect_frequencies({.temperature = 1, .top_k = 2}, {0, 4, 0, 3, 0});
  expect_frequencies({.temperature = 1, .top_k = 99}, {1, 4, 2, 3, 0});
  expect_frequencies({.temperature = 1, .top_p = 0.75}, {0, 4, 2, 3, 0});
  expect_frequencies({.temperature = 1, .top_p = 1e-9}, {0, 1, 0, 0, 0});
  expect_frequencies({.temperature = 1, .min_p = 0.4}, {0, 4, 2, 3, 0});
  // top_p counts within what the temperature and top_k have left.
  expect_frequencies({.temperature = 0.5, .top_p = 0.75}, {0, 16, 0, 9, 0});
  expect_frequencies({.temperature = 1, .top_k = 3, .top_p = 0.75}, {0, 4, 0, 3, 0});
}

TEST(Sampler, RefusesLogitsThatAreNoDistribution) {
  Sampler sampler({.temperature = 1, .top_p = 0.5}, 2);
  EXPECT_THROW(sampler.draw(std::vector{1.F, NAN}, 0, 0), Error);
  EXPECT_THROW(sampler.draw(std::vector{1.F, INFINITY}, 0, 0), Error);
}

/// A stand-in for a model, whose next token depends on all that came before.
std::int32_t token_after(const Tokens& history) {
  std::uint64_t hash = 0;
  for (const std::int32_t token : history) hash = mix(hash, token);
  return static_cast<std::int32_t>(hash % 10);
}

Tokens run_stand_in(const Batch& batch, const BatchLimits& limits, std::vector<Tokens>& caches) {
  EXPECT_LE(batch.tokens.size(), limits.rows);
  EXPECT_LE(batch.output_rows.size(), limits.output_rows);
  Tokens result;
  for (std::int32_t row = 0; row < std::ssize(batch.tokens); ++row) {
    Tokens& cache = caches.at(batch.slots[row]);
    if (batch.positions[row] == 0) cache.clear();
    EXPECT_EQ(batch.positions[row], std::ssize(cache));
    cache.push_back(batch.tokens[row]);
    EXPECT_LE(cache.size(), limits.positions);
    if (std::ranges::count(batch.output_rows, row) == 1) result.push_back(token_after(cache));
  }
  return result;
}

Sequence continue_alone(Tokens history, const BatchingRules& rules) {
  Sequence sequence;
  while (sequence.ending == Ending::none) {
    history.push_back(token_after(history));
    sequence.tokens.push_back(history.back());
    if (history.size() > rules.context_length) sequence.ending = Ending::context_length;
    if (sequence.tokens.size() == rules.max_tokens) sequence.ending = Ending::max_tokens;
    if (history.back() == rules.end_tokens[0]) sequence.ending = Ending::end_token;
  }
  return sequence;
}

TEST(Batcher, GivesEverySequenceWhatItWouldGetAlone) {
  std::mt19937 random(1);
  const auto up_to = [&](std::size_t most) { return 1 + random() % most; };
  for (int trial = 0; trial < 300; ++trial) {
    const BatchingRules rules{up_to(20), up_to(30), {0}, up_to(5), up_to(12), up_to(4)};
    std::vector<Tokens> prompts(up_to(15));
    for (Tokens& prompt : prompts) {
      for (auto left = up_to(rules.context_length); left > 0; --left)
        prompt.push_back(std::int32_t(up_to(99)));
    }
    Batcher batcher(prompts, rules);
    std::vector<Tokens> caches(batcher.limits().slots);
    std::deque<Tokens> results;
    while (true) {
      while (const auto* flight = batcher.start()) {
        results.push_back(run_stand_in(flight->batch, batcher.limits(), caches));
      }
      ASSERT_LE(results.size(), rules.micro_batches);
      if (batcher.oldest() == nullptr) break;
      batcher.finish(results.front());
      results.pop_front();
    }
    for (std::size_t index = 0; index < prompts.size(); ++index) {
      const Sequence alone = continue_alone(prompts[index], rules);
      ASSERT_EQ(batcher.sequences()[index].tokens, alone.tokens) << "trial " << trial;
      ASSERT_TRUE(batcher.sequences()[index].ending == alone.ending) << "trial " << trial;
    }
  }
}

TEST(Batcher, KeepsEveryMicroBatchInFlight) {
  const std::vector<Tokens> prompts = {Tokens(40, 1), {1}, {1}, {1}, {1}, {1}};
  Batcher batcher(prompts, {100, 200, {}, 3, 8, 32});
  for (int chunk = 0; chunk < 3; ++chunk) ASSERT_EQ(batcher.start()->batch.positions.front(), 8 * chunk);
  for (int step = 0; step < 50; ++step) {
    batcher.finish(Tokens(batcher.oldest()->batch.output_rows.size(), 1));
    const Batcher::Flight* flight = batcher.start();
    if (step < 20) continue;
    ASSERT_NE(flight, nullptr);
    EXPECT_EQ(flight->batch.tokens.size(), 2U);
  }
}

TEST(Split, CountsTheOutputHeadAmongTheBytes) {
  // The head weighs as much as four layers.
  const test::SlowModel slow({.layers = 8, .vocabulary_size = 1728});
  const LlamaFiles model(slow.folder());
  using Layers = std::vector<std::vector<int>>;
  EXPECT_EQ(plan_even_bytes(model, 2).layers, (Layers{{6}, {2}}));
  EXPECT_EQ(plan_even_bytes(model, 3).layers, (Layers{{4}, {3}, {1}}));
  EXPECT_EQ(plan_even_bytes(model, 8).layers, Layers(8, {1}));
  EXPECT_EQ(plan_even_layers(model, 2).layers, (Layers{{4}, {4}}));
}

TEST(Split, CountsEachLayersOwnBytes) {
  const test::SlowModel slow({.layers = 8});
  LlamaFiles model(slow.folder());
  for (const std::size_t layer : {0, 1}) model.decoders[layer].down.weights[0].rows *= 12;
  EXPECT_EQ(plan_even_bytes(model, 2).layers, (std::vector<std::vector<int>>{{2}, {6}}));
}

TEST(Split, MovesLayersToWhereTheyFit) {
  // The head weighs as much as four layers.
  const test::SlowModel slow({.layers = 8, .vocabulary_size = 1728});
  const LlamaFiles model(slow.folder());
  const auto fit = [&](const std::array<std::size_t, 3>& layers, bool reserves_cache = false) {
    std::vector<RankRoom> rooms;
    rooms.reserve(layers.size());
    for (const std::size_t count : layers)
      rooms.push_back({count * model.decoders[0].matrix_bytes(), reserves_cache});
    return fit_plan(model, plan_even_bytes(model, 3), rooms, {.slots = 1, .positions = 9}).layers;
  };
  using Layers = std::vector<std::vector<int>>;
  EXPECT_EQ(fit({9, 9, 9}), (Layers{{4}, {3}, {1}}));
  EXPECT_EQ(fit({1, 2, 9}), (Layers{{1}, {2}, {5}}));
  EXPECT_EQ(fit({6, 1, 5}), (Layers{{6}, {1}, {1}}));
  EXPECT_THROW(fit({5, 1, 5}), Error);
  EXPECT_THROW(fit({6, 1, 5}, true), Error);
}

}  // namespace
}  // namespace collectives::detail
