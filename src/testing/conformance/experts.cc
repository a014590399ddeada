// TokenExchange, against a model that knows every rank's tokens.
#include "testing/conformance/model.h"

namespace collectives::test {
namespace {

struct Tokens {
  Tokens(const ExpertLayout& layout, int ranks, DataType type, std::uint64_t seed) {
    Dice dice(seed);
    count = dice.pick(std::array<std::size_t, 4>{0, 1, 9, 40});
    rows = random_values(type, count * layout.width, seed);
    // Now and then all choose among a few experts, which leaves ranks without rows.
    const std::size_t choices =
        dice.below(3) == 0 ? 2 : static_cast<std::size_t>(ranks * layout.experts_per_rank) + 1;
    for (std::size_t choice = 0; choice < count * layout.top_k; ++choice) {
      experts.push_back(static_cast<double>(dice.below(choices)) - 1);
      weights.push_back(static_cast<double>(dice.below(1000)) / 512);
    }
  }

  std::size_t count;
  Bytes rows;
  std::vector<double> experts;
  std::vector<double> weights;
};

/// What an expert makes of one element.
double expert_result(int expert, double value) { return value * (expert % 2 == 0 ? 2 : -0.5); }

void check_combine(Rank& self, TokenExchange& exchange, const ExpertLayout& layout, const Tokens& own,
                   const Buffer& results, bool has_weights, DataType token_type) {
  const DataType type = results.type();
  const Array weights(self, DataType::float32,
                      to_elements(DataType::float32, has_weights ? own.weights : std::vector<double>()));
  const Array out(self, type, random_bytes(own.count * layout.width * size_of(type), 1));
  exchange.combine(results, weights.buffer(), out.buffer(), self.options);

  std::vector<double> expected(own.count * layout.width);
  for (std::size_t at = 0; at < expected.size(); ++at) {
    float sum = 0;
    for (std::size_t choice = at / layout.width * layout.top_k, end = choice + layout.top_k; choice < end;
         ++choice) {
      if (own.experts[choice] < 0) continue;
      const double result =
          expert_result(static_cast<int>(own.experts[choice]), element_at(token_type, own.rows, at));
      // The product is exact as a double, so this rounds it once, and cannot be fused with the addition.
      sum += static_cast<float>(element_at(type, to_elements(type, {&result, 1}), 0) *
                                (has_weights ? own.weights[choice] : 1));
    }
    expected[at] = sum;
  }
  EXPECT_EQ(difference(type, out.read(), to_elements(type, expected)), "");
}

void check_round(Rank& self, TokenExchange& exchange, const ExpertLayout& layout, Dice& dice) {
  const DataType type =
      dice.pick(std::array{DataType::float32, DataType::float16, DataType::bfloat16, DataType::float8_e4m3});
  std::vector<Tokens> all;
  all.reserve(self.size);
  for (int rank = 0; rank < self.size; ++rank) all.emplace_back(layout, self.size, type, dice.seed());
  Dice own_dice(dice.seed() + self.rank);
  const Tokens& own = all[self.rank];
  const Array tokens(self, type, own.rows);
  const DataType number = own_dice.flip() ? DataType::int32 : DataType::int64;
  const Array experts(self, number, to_elements(number, own.experts));
  const Buffer rows = exchange.dispatch(tokens.buffer(), experts.buffer(), self.options);

  const std::size_t row_bytes = layout.width * size_of(type);
  Bytes expected;
  std::vector<double> results;
  std::vector<std::size_t> counts(layout.experts_per_rank);
  for (int local = 0; local < layout.experts_per_rank; ++local) {
    const int expert = self.rank * layout.experts_per_rank + local;
    for (const Tokens& theirs : all) {
      for (std::size_t choice = 0; choice < theirs.experts.size(); ++choice) {
        if (theirs.experts[choice] != expert) continue;
        const ByteView row = std::span(theirs.rows).subspan(choice / layout.top_k * row_bytes, row_bytes);
        expected.insert(expected.end(), row.begin(), row.end());
        for (std::size_t at = 0; at < layout.width; ++at)
          results.push_back(expert_result(expert, element_at(type, row, at)));
        ++counts[local];
      }
    }
  }
  EXPECT_TRUE(std::ranges::equal(exchange.counts(), counts));
  ASSERT_EQ(rows.size_bytes(), expected.size());
  auto* const received = static_cast<std::byte*>(rows.data());
  EXPECT_EQ(difference(type, self.memory->download(received, rows.size_bytes()), expected), "");

  const DataType result_type = size_of(type) == 1 ? DataType::bfloat16 : type;
  const Array apart(self, result_type, to_elements(result_type, results));
  const bool is_in_place = result_type == type && (dice.flip() || own_dice.flip());
  if (is_in_place) self.memory->upload(received, to_elements(type, results));
  for (const bool has_weights : {true, false})
    check_combine(self, exchange, layout, own, is_in_place ? rows : apart.buffer(), has_weights, type);
}

TEST_P(Conformance, TokensReachTheirExpertsAndComeBack) {
  if (!GetParam().traits.has_kernels)
    GTEST_SKIP() << "This needs the library's kernels, which nvcc compiles.";
  on_every_rank([](Rank& self) {
    Dice dice(self.size);
    for (const ExpertLayout& layout :
         {ExpertLayout{1, 1, 1}, ExpertLayout{3, 2, 72}, ExpertLayout{2, 4, 37}}) {
      TokenExchange exchange(self.group, layout);
      for (int round = 0; round < 6; ++round) {
        // A ProcessGroup's ranks may each change their kind of memory.
        std::unique_ptr<Memory> memory = make_cpu_memory(self.world);
        const bool is_on_cpu = self.layout.group != Layout::Group::coordinator && round % 2 == 0;
        if (is_on_cpu) std::swap(memory, self.memory);
        check_round(self, exchange, layout, dice);
        if (is_on_cpu) std::swap(memory, self.memory);
      }
    }
  });
}

}  // namespace
}  // namespace collectives::test
