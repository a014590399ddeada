// Rounding, NaN, and the same bits on every rank and in every run.
#include "testing/conformance/numerics.h"

#include <algorithm>
#include <string_view>

#include "algorithms/tuning.h"
#include "testing/conformance/model.h"

namespace collectives::test {
namespace {

/// One count that travels with the call's signature, and one that the ranks share out.
std::array<std::size_t, 2> small_and_large(const Rank& self, DataType type) {
  const std::size_t bytes =
      std::max(detail::shm_inline_bytes(self.size), detail::network_inline_bytes(self.size));
  return {509, bytes / size_of(type) + 37};
}

}  // namespace

std::size_t digest_of(ByteView bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

void expect_same_on_every_rank(Rank& self, const std::vector<std::size_t>& digests) {
  if (::testing::Test::HasFailure()) return;
  std::vector<std::size_t> of_rank_0 = digests;
  self.world.broadcast(of_rank_0, 0);
  EXPECT_EQ(digests, of_rank_0);
}

std::vector<std::size_t> reduce_everything(Rank& self, std::span<const DataType> types, Values values,
                                           bool with_large) {
  Dice dice(self.size);
  std::vector<std::size_t> digests;
  for (const DataType type : types) {
    for (const ReduceOp op : ops_for(self, type)) {
      Call call = random_call(self, dice, Kind::all_reduce, type, op, 0);
      const Patterns patterns = make_patterns(self, call, values);
      const auto counts = small_and_large(self, type);
      for (const std::size_t count : std::span(counts).first(with_large ? 2 : 1)) {
        call.count = count;
        digests.push_back(digest_of(check_call(self, call, patterns)));
      }
    }
  }
  return digests;
}

namespace {

/// Runs the patterns through each reducing operation, by each algorithm.
void check_every_path(Rank& self, DataType type, ReduceOp op, const Patterns& patterns) {
  Dice dice(self.size);
  for (const Kind kind : reducing_kinds) {
    for (const std::size_t count : small_and_large(self, type)) {
      check_call(self, random_call(self, dice, kind, type, op, count), patterns);
    }
  }
}

/// One element for each three ranks that are all on one host, or all on different ones. They hold
/// 256, 1 and 1 in bfloat16, or 2048, 1 and 1 in float16: rounding after each addition would lose both ones.
void check_single_rounding(Rank& self, DataType type) {
  const double large = 2 / epsilon(type);
  const std::vector<int>& hosts = self.layout.hosts;
  std::vector<std::vector<double>> values(self.size);
  for (int a = 0; a < self.size; ++a) {
    for (int b = 0; b < self.size; ++b) {
      for (int c = b + 1; c < self.size; ++c) {
        const int shared = int{hosts[a] == hosts[b]} + int{hosts[a] == hosts[c]} + int{hosts[b] == hosts[c]};
        if (a == b || a == c || shared == 1) continue;
        for (std::vector<double>& of_rank : values) of_rank.push_back(0);
        values[a].back() = large;
        values[b].back() = values[c].back() = 1;
      }
    }
  }
  if (values[0].empty()) return;
  Patterns patterns{{}, to_elements(type, std::vector(values[0].size(), large + 2))};
  for (const std::vector<double>& of_rank : values) patterns.inputs.push_back(to_elements(type, of_rank));
  check_every_path(self, type, ReduceOp::sum, patterns);
}

void check_avg_of_the_largest(Rank& self, DataType type) {
  const double largest = type == DataType::float16 ? 65504 : 0x1.FEp127;
  const Bytes values = to_elements(type, std::array{largest, -largest, largest / 2});
  const double tolerance = largest * epsilon(type);
  check_every_path(self, type, ReduceOp::avg,
                   {std::vector(self.size, values), values, {tolerance, tolerance, tolerance}});
}

void check_integer_avg_truncates(Rank& self, DataType type) {
  const double almost_two = 2.0 * self.size - 1;
  Patterns patterns{std::vector(self.size, to_elements(type, std::array{0.0, 0.0})),
                    to_elements(type, std::array{1.0, -1.0})};
  patterns.inputs.back() = to_elements(type, std::array{almost_two, -almost_two});
  check_every_path(self, type, ReduceOp::avg, patterns);
}

TEST_P(Numerics, PrecisionRules) {
  on_every_rank([](Rank& self) {
    check_integer_avg_truncates(self, DataType::int8);
    check_integer_avg_truncates(self, DataType::int64);
    Dice dice(self.size);
    for (const Kind kind : {Kind::reduce, Kind::reduce_scatter, Kind::reduce_scatter_v}) {
      for (const DataType type : float_types) {
        for (const ReduceOp op : ops_for(type)) {
          const Call call = random_call(self, dice, kind, type, op, 1 + dice.below(3000));
          check_call(self, call, make_patterns(self, call, Values::rounded));
          check_call(self, call, make_patterns(self, call, Values::special));
        }
      }
    }
    if (!self.layout.traits.has_cpu_precision) return;
    for (const DataType type : {DataType::float16, DataType::bfloat16}) {
      check_single_rounding(self, type);
      check_avg_of_the_largest(self, type);
    }
  });
}

TEST_P(Numerics, SameBitsOnEveryRankAndInEveryRun) {
  on_every_rank([](Rank& self) {
    Rank second_run(self.layout);
    for (const Values values : {Values::rounded, Values::special}) {
      const std::vector digests = reduce_everything(self, float_types, values, true);
      expect_same_on_every_rank(self, digests);
      if (self.layout.traits.has_cpu_precision) {
        EXPECT_EQ(reduce_everything(second_run, float_types, values, true), digests);
      }
    }
  });
}

}  // namespace
}  // namespace collectives::test
