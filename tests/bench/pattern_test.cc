// The benchmarks' checker: it accepts what a plain reference computes, and nothing else.
#include "workload/pattern.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "contenders/loop.h"
#include "testing/conformance/reference.h"

namespace collectives::bench {
namespace {

using test::Bytes;

Bytes input_of(const Case& call, int rank) {
  Bytes input(splits_input(call.collective) ? call.size_bytes() : call.count * size_of(call.type));
  repeat(input_tile(call, rank), input);
  return input;
}

std::vector<Bytes> inputs_of(const Case& call) {
  std::vector<Bytes> inputs(call.ranks);
  for (int rank = 0; rank < call.ranks; ++rank) inputs[rank] = input_of(call, rank);
  return inputs;
}

Bytes reduce(const Case& call, std::span<const Bytes> inputs) {
  return test::reference_reduce(call.type, call.op, inputs, call.ranks);
}

TEST(BenchPattern, AcceptsEveryReductionInEitherOrderOfTheRanks) {
  for (const DataType type : test::all_types) {
    for (const ReduceOp op : test::ops_for(type)) {
      for (const int ranks : {1, 2, 7, 300}) {
        SCOPED_TRACE(testing::Message() << to_string(type) << " " << to_string(op) << " " << ranks);
        const Case call{.type = type, .op = op, .ranks = ranks, .count = 50};
        std::vector<Bytes> inputs = inputs_of(call);
        EXPECT_EQ(count_wrong(call, 0, reduce(call, inputs)), 0U);
        std::ranges::reverse(inputs);
        EXPECT_EQ(count_wrong(call, 0, reduce(call, inputs)), 0U);
      }
    }
  }
}

TEST(BenchPattern, CatchesARankLeftOutOfEveryReduction) {
  for (const DataType type : test::all_types) {
    for (const ReduceOp op : test::ops_for(type)) {
      SCOPED_TRACE(testing::Message() << to_string(type) << " " << to_string(op));
      const Case call{.type = type, .op = op, .ranks = 8, .count = 200};
      const std::vector<Bytes> inputs = inputs_of(call);
      EXPECT_GT(count_wrong(call, 0, reduce(call, std::span(inputs).first(7))), 0U);
    }
  }
}

TEST(BenchPattern, CountsOneFlippedBitAnywhere) {
  const Case call{.ranks = 3, .count = 10'000};
  const Bytes right = reduce(call, inputs_of(call));
  for (const std::size_t at : {std::size_t{0}, std::size_t{4093 * 4}, right.size() - 1}) {
    Bytes output = right;
    output[at] ^= std::byte{1};
    EXPECT_EQ(count_wrong(call, 0, output), 1U) << at;
  }
}

TEST(BenchPattern, CatchesAChunkInTheWrongPlace) {
  const Case call{.ranks = 2, .count = 16384};
  Bytes output = reduce(call, inputs_of(call));
  std::copy_n(output.begin(), 32768, output.begin() + 32768);
  EXPECT_GT(count_wrong(call, 0, output), 8000U);
}

TEST(BenchPattern, KnowsWhichBlockOfAnAllToAllComesFromWhere) {
  const Case call{.collective = Collective::all_to_all, .ranks = 3, .count = 5000};
  const std::ptrdiff_t block = 20'000;
  Bytes output;
  for (const Bytes& input : inputs_of(call))
    output.insert(output.end(), input.begin() + block, input.end() - block);
  EXPECT_EQ(count_wrong(call, 1, output), 0U);
  EXPECT_GT(count_wrong(call, 2, output), 14'000U);
  std::ranges::rotate(output, output.begin() + block);
  EXPECT_GT(count_wrong(call, 1, output), 14'000U);
}

/// A world of one, in which an allreduce is a copy.
struct FakeContender final : Contender {
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void barrier() override { calls_since_barrier = 0; }
  void maximum(std::span<double> /*values*/) override {}
  void run(const Case& /*call*/, const Arguments& arguments) override {
    const std::span<std::byte> in = bytes_of(arguments.in);
    if (works) std::memmove(arguments.out.data(), in.data(), in.size());
    first_bytes.insert(in.front());
    if (spoils_input && first_bytes.size() == 1 && checked) in.front() = ~in.front();
    checked = true;
    longest_run = std::max(longest_run, ++calls_since_barrier);
  }

  bool works = true;
  bool spoils_input = false;
  bool checked = false;
  std::set<std::byte> first_bytes;
  int calls_since_barrier = 0;
  int longest_run = 0;
};

TEST(ComparisonLoop, RefusesToTimeAWrongResult) {
  FakeContender contender;
  contender.works = false;
  EXPECT_THROW(measure(contender, {.call = {.count = 16}}), std::runtime_error);
}

TEST(ComparisonLoop, TimesARootedCollectiveOneCallAtATime) {
  FakeContender contender;
  const Timings timings = measure(contender, {.call = {.collective = Collective::scatter, .count = 16}});
  EXPECT_EQ(contender.longest_run, 1);
  EXPECT_GE(timings.batch_means.size(), 3U);
  EXPECT_GE(timings.single_calls.size(), 3U);
}

TEST(ComparisonLoop, RewritesTheInputOnlyWhenAsked) {
  for (const bool rewrite : {false, true}) {
    FakeContender contender;
    contender.spoils_input = true;
    measure(contender, {.call = {.count = 16}, .rewrite = rewrite});
    EXPECT_EQ(contender.first_bytes.size(), rewrite ? 1U : 2U);
  }
}

}  // namespace
}  // namespace collectives::bench
