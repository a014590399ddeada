#include "models/generator.h"

#include <collectives/testing.h>

#include <cstring>
#include <fstream>
#include <thread>

#include "generate/allocations.h"
#include "generate/generating.h"

namespace collectives::detail {
namespace {

using test::SlowModel;
using test::TinyModel;

TEST(Generator, AgreesWithASlowModel) {
  using Style = TinyModel::Style;
  for (const TinyModel& shape :
       {TinyModel{Style::llama, DataType::bfloat16, true}, TinyModel{Style::llama, DataType::float32, false},
        TinyModel{Style::qwen2, DataType::float16, false, 3},
        TinyModel{.style = Style::qwen3, .layers = 2}}) {
    const SlowModel slow(shape);
    const GenerationRequest request = mixed_request();
    const Generated made = generate_on(lone_rank(), slow, request);
    EXPECT_EQ(made.report.prompt.tokens, 77U);
    EXPECT_EQ(made.report.decode.tokens, 5 * 11U);
    for (std::size_t index = 0; index < request.prompts.size(); ++index) {
      EXPECT_LT(slow.error_of(request.prompts[index], made.tokens[index], made.logits[index]), 1e-4);
      Tokens likeliest;
      for (auto row = made.logits[index].begin(); row != made.logits[index].end(); row += 280) {
        likeliest.push_back(static_cast<std::int32_t>(std::max_element(row, row + 280) - row));
      }
      EXPECT_EQ(made.report.sequences[index].tokens, likeliest);
    }
  }
}

COLLECTIVES_TEST(Generator, GivesTheSameBitsHoweverTheWorkIsDivided, 5) {
  const SlowModel slow({.type = DataType::bfloat16});
  GroupCoordinator world = join_on_cpu();
  for (const Sampling& sampling :
       {Sampling(), Sampling{.temperature = 1.5, .top_k = 50, .top_p = 0.95, .seed = 7}}) {
    GenerationRequest request = mixed_request();
    request.sampling = sampling;
    const Generated wanted = generate_on(lone_rank(), slow, request);
    // The first and the last stage may have no decoder at all.
    for (const pipeline::Plan& plan :
         std::vector<pipeline::Plan>{{.layers = {{5}}, .micro_batches = 2},
                                     {.layers = {{3}, {2}}, .micro_batches = 2},
                                     {.layers = {{1}, {1}, {3}}, .micro_batches = 1},
                                     {.layers = {{0}, {2}, {3}, {0}}, .micro_batches = 7},
                                     {.layers = pipeline::split_evenly(5, 5), .micro_batches = 4}}) {
      const std::size_t stages = plan.layers.size();
      const std::optional<GroupCoordinator> group = first_ranks(world, stages);
      if (!group) continue;
      request.chunk_rows = 9 * stages;
      request.batch_sequences = 1 + stages % 2;
      request.records = (world.rank() + stages) % 2 == 0;
      const Generated made = generate_on(*group, slow, request, stages == 1 ? 3 : 1, plan);
      EXPECT_EQ(made.report.stages.size(), stages);
      if (!world.is_first_rank()) continue;
      EXPECT_EQ(made.tokens, wanted.tokens) << stages << " stages";
      EXPECT_TRUE(made.logits == wanted.logits) << stages << " stages";
    }
  }
}

COLLECTIVES_TEST(Generator, MovesLayersOffASlowStageAndKeepsTheBits, 2) {
  const SlowModel slow({.layers = 12});
  GroupCoordinator world = join_on_cpu();
  GenerationRequest request = mixed_request();
  const Generated wanted = generate_on(lone_rank(), slow, request);
  request.planning = Planning::always;
  for (const int slow_stage : {0, 1}) {
    request.profile_clock = [time = TimePoint(),
                             tick = Milliseconds(world.rank() == slow_stage ? 3 : 1)]() mutable {
      return time += tick;
    };
    const Generated made = generate_on(world, slow, request, 1, {{.layers = {{6}, {6}}, .micro_batches = 2}});
    ASSERT_TRUE(made.report.forecast);
    EXPECT_NEAR(made.report.forecast->speeds[slow_stage], 1. / 3, 1e-3);
    EXPECT_EQ(made.report.stages[slow_stage].layers, 0);
    EXPECT_TRUE(!world.is_first_rank() || made.logits == wanted.logits);
  }
}

TEST(Generator, RefusesLogitsThatAreNotFinite) {
  const SlowModel slow({.tied_embeddings = false});
  slow.spoil("lm_head.weight");
  for (const double temperature : {0, 1}) {
    try {
      generate_on(lone_rank(), slow, {.prompts = {{1, 2}}, .sampling = {.temperature = temperature}});
      ADD_FAILURE() << "no error at temperature " << temperature;
    } catch (const Error& error) {
      EXPECT_TRUE(std::strstr(error.what(), "position 1 of prompt 1 are not finite")) << error.what();
    }
  }
}

TEST(Generator, SamplesDifferBySeedAndByPrompt) {
  const SlowModel slow;
  GenerationRequest request{.prompts = {{1, 2}, {1, 2}}, .max_tokens = 20, .sampling = {.temperature = 2}};
  const Generated first = generate_on(lone_rank(), slow, request);
  EXPECT_NE(first.tokens[0], first.tokens[1]);
  request.sampling.seed = 1;
  EXPECT_NE(generate_on(lone_rank(), slow, request).tokens[0], first.tokens[0]);
}

COLLECTIVES_TEST(Generator, EndsEachSequenceByItself, 2) {
  const SlowModel slow({.context_length = 55});
  GenerationRequest request = mixed_request();
  request.sampling.temperature = 3;
  const Generated endless = generate_on(lone_rank(), slow, request);
  const std::int32_t end_token = endless.tokens[2][3];
  test::write_file(slow.folder() / "generation_config.json",
                   "{\"eos_token_id\": " + std::to_string(end_token) + "}");
  request.ignores_end_tokens = false;
  const Generated made = generate_on(join_on_cpu(), slow, request);
  if (testing::rank() != 0) return;
  const std::vector<Sequence>& sequences = made.report.sequences;
  EXPECT_TRUE(sequences[0].ending == Ending::max_tokens && sequences[1].ending == Ending::context_length &&
              sequences[2].ending == Ending::end_token);
  EXPECT_EQ(sequences[0].tokens, endless.tokens[0]);
  EXPECT_EQ(sequences[1].tokens.size(), 6U);
  EXPECT_EQ(sequences[2].tokens, Tokens(endless.tokens[2].begin(), endless.tokens[2].begin() + 4));
}

void expect_no_allocation_in_decoding(GroupCoordinator group, const Sampling& sampling,
                                      const char* generation_config = "{}", int tensor_parallel = 1) {
  const SlowModel slow;
  test::write_file(slow.folder() / "generation_config.json", generation_config);
  const LlamaFiles model(slow.folder());
  std::array<TimePoint, 2> window{};
  GenerationRequest request{
      .prompts = {{1}, {2, 3}, {4}}, .max_tokens = 100, .ignores_end_tokens = true, .sampling = sampling};
  request.on_token = [&](const NewToken& token) {
    if (token.index == 10 || token.index == 90) window[token.index / 90] = Clock::now();
    // Long enough for the other stages to stop polling, and sleep.
    if (token.sequence == 0 && token.index % 30 == 5) std::this_thread::sleep_for(Milliseconds(40));
  };
  generate(group, model, compute::ComputeDevice("cpu", {2}),
           plan_even_bytes(model, group.size() / tensor_parallel), request);
  group.broadcast(std::as_writable_bytes(std::span(window)), 0);
  EXPECT_GT(test::allocations_between(TimePoint(), window[0]), 0U);
  EXPECT_LT(window[0], window[1]);
  EXPECT_EQ(test::allocations_between(window[0], window[1]), 0U);
}

TEST(Generator, AllocatesNothingInADecodeStep) {
  expect_no_allocation_in_decoding(lone_rank(), {});
  expect_no_allocation_in_decoding(lone_rank(), {.temperature = 1, .top_k = 40, .top_p = 0.9});
  expect_no_allocation_in_decoding(lone_rank(), {},
                                   R"({"repetition_penalty": 1.5, "no_repeat_ngram_size": 2})");
}

// Its chores come round every half second, so any of them would now and then fall in a step.
COLLECTIVES_TEST(Generator, RunsBesideAControlThreadThatAllocatesNothingOnOneHost, 2) {
  GroupCoordinator world = join_on_cpu();
  std::array<TimePoint, 2> window{};
  for (TimePoint& end : window) {
    std::this_thread::sleep_for(Milliseconds(700));
    end = Clock::now();
  }
  world.barrier();
  EXPECT_EQ(test::allocations_between(window[0], window[1]), 0U);
}

COLLECTIVES_TEST(Generator, AllocatesNothingInADecodeStepOnAnyStage, 3) {
  GroupCoordinator world = join_on_cpu();
  // A group sets up a thread and some lists at its first transfers that have to wait, which could otherwise
  // fall in any step.
  std::array<int, 2> greetings{};
  Work from_next = world.irecv(std::span(greetings).first(1), world.next_rank());
  Work from_previous = world.irecv(std::span(greetings).last(1), world.prev_rank());
  std::this_thread::sleep_for(Milliseconds(200));
  world.barrier();
  for (const int peer : {world.next_rank(), world.prev_rank()}) world.send(std::array{1}, peer);
  from_next.wait();
  from_previous.wait();
  world.exchange(
      {Transfer::send(ConstBuffer(), world.next_rank()), Transfer::recv(Buffer(), world.prev_rank())});
  expect_no_allocation_in_decoding(world, {});
}

COLLECTIVES_TEST(Generator, AllocatesNothingInATensorParallelDecodeStep, 2) {
  const GroupCoordinator world = join_on_cpu();
  expect_no_allocation_in_decoding(world, {}, "{}", 2);
  expect_no_allocation_in_decoding(world, {.temperature = 1}, "{}", 2);
}

std::optional<std::size_t> bytes_read_so_far() {
  std::string name;
  std::size_t bytes = 0;
  return std::ifstream("/proc/self/io") >> name >> bytes ? std::optional(bytes) : std::nullopt;
}

COLLECTIVES_TEST(Generator, ReadsOnlyItsOwnWeightsAndTheEmbeddingRowsItNeeds, 3) {
  if (!bytes_read_so_far()) GTEST_SKIP() << "This kernel does not count what a process reads";
  const SlowModel slow({.tied_embeddings = false});
  const LlamaFiles model(slow.folder());
  GroupCoordinator world = join_on_cpu();
  const compute::ComputeDevice cpu("cpu", {1});
  const std::size_t before = *bytes_read_so_far();
  const GenerationReport report =
      generate(world, model, cpu, plan_even_layers(model, 3), {.prompts = {{1, 2}}, .max_tokens = 3});
  const std::size_t read = *bytes_read_so_far() - before;
  const std::size_t own = report.stages[world.rank()].ranks[0].weight_bytes;
  EXPECT_GE(read, own);
  // The embedding is the smallest thing that it could read in vain.
  EXPECT_LT(read, own + model.embedding.size_bytes() / 2);
}

COLLECTIVES_TEST(Generator, TellsEveryRankOfABadRequest, 2) {
  const GroupCoordinator world = join_on_cpu();
  const auto refusal = [&](const TinyModel& shape, const Tokens& prompt) -> std::string {
    try {
      generate_on(world, SlowModel(shape), {.prompts = {{1}, prompt}, .max_tokens = 1});
    } catch (const Error& error) {
      if (error.code() == ErrorCode::invalid_argument) return error.what();
    }
    return "";
  };
  EXPECT_TRUE(refusal({}, {}).starts_with("rank 0: prompt 2 has no tokens"));
  EXPECT_TRUE(refusal({}, {280}).starts_with("rank 0: prompt 2 has token 280, but vocab_size is 280"));
  const unsigned own = world.is_first_rank() ? 4 : 2;
  for (const TinyModel& shape : {TinyModel{.heads = own}, TinyModel{.seed = own}}) {
    EXPECT_TRUE(
        refusal(shape, {1}).ends_with("another configuration or other weights than the model of rank 0"));
  }
  EXPECT_EQ(generate_on(world, SlowModel(), {.prompts = {Tokens(128, 1)}}).report.stages.size(), 2U);
}

}  // namespace
}  // namespace collectives::detail
