#include "algorithms/reduce/reduce.h"

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>

#include "algorithms/reduce/targets.h"
#include "testing/conformance/reference.h"

#if defined(__x86_64__)
#include <pmmintrin.h>
#endif

namespace collectives::detail {
namespace {

using test::Bytes;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

Bytes run(const Reduction& reduction, const std::vector<Bytes>& inputs) {
  std::vector<const std::byte*> pointers;
  pointers.reserve(inputs.size());
  for (const Bytes& input : inputs) pointers.push_back(input.data());
  Bytes out(inputs[0].size());
  reduce(reduction, pointers, out.size() / size_of(reduction.type), out.data());
  return out;
}

std::string describe(const Reduction& reduction, std::size_t inputs) {
  return fmt::format("{} of {} {} inputs, divisor {}", to_string(reduction.op), inputs,
                     to_string(reduction.type), reduction.divisor);
}

void check(const Reduction& reduction, const std::vector<Bytes>& inputs) {
  const Bytes expected = test::reference_reduce(reduction.type, reduction.op, inputs, reduction.divisor);
  EXPECT_EQ(test::difference(reduction.type, run(reduction, inputs), expected), "")
      << describe(reduction, inputs.size());
}

void check_every_op(DataType type, const std::vector<Bytes>& inputs) {
  for (const ReduceOp op : test::ops_for(type)) check({type, op, static_cast<double>(inputs.size())}, inputs);
}

/// One value per input, repeated so that it meets every width of vector.
void check_example(DataType type, ReduceOp op, const std::vector<double>& values, double expected) {
  const auto repeated = [&](double value) { return test::to_elements(type, std::vector(511, value)); };
  std::vector<Bytes> inputs(values.size());
  std::ranges::transform(values, inputs.begin(), repeated);
  const Reduction reduction{type, op, static_cast<double>(values.size())};
  EXPECT_EQ(test::difference(type, run(reduction, inputs), repeated(expected)), "")
      << describe(reduction, values.size());
}

Bytes every_pattern(DataType type) {
  Bytes elements(size_of(type) << (8 * size_of(type)));
  for (std::size_t index = 0; index * size_of(type) < elements.size(); ++index) {
    std::memcpy(&elements[index * size_of(type)], &index, size_of(type));
  }
  return elements;
}

class Reduce : public ::testing::TestWithParam<SimdTarget> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam().bit); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(Targets, Reduce, ::testing::ValuesIn(simd_targets()),
                         [](const auto& target) { return std::string(target.param.name); });

TEST(SimdTargets, TheBestIsInUse) { EXPECT_EQ(simd_target_in_use(), simd_targets().at(0).name); }

TEST_P(Reduce, RunsOnTheForcedTarget) { EXPECT_EQ(simd_target_in_use(), GetParam().name); }

TEST_P(Reduce, IntegersWrapAndAvgTruncates) {
  check_example(DataType::int8, ReduceOp::sum, {127, 1}, -128);
  check_example(DataType::uint8, ReduceOp::product, {17, 16}, 16);
  check_example(DataType::int32, ReduceOp::product, {65536, 32768}, -0x1p31);
  check_example(DataType::uint64, ReduceOp::sum, {0x1p63, 0x1p63, 5}, 5);
  check_example(DataType::int8, ReduceOp::avg, {100, 100}, -28);
  check_example(DataType::uint8, ReduceOp::avg, {100, 100}, 100);
  for (const DataType type : {DataType::int8, DataType::int32, DataType::int64}) {
    check_example(type, ReduceOp::avg, {-3, -4}, -3);
    check_example(type, ReduceOp::min, {-1, 1}, -1);
  }
}

TEST_P(Reduce, MinAndMaxPropagateNanAndOrderZeros) {
  for (const DataType type : test::float_types) {
    for (const ReduceOp op : {ReduceOp::min, ReduceOp::max}) {
      check_example(type, op, {-nan, 1, 2}, nan);
      check_example(type, op, {infinity, -infinity, nan}, nan);
      check_example(type, op, {0.0, -0.0}, op == ReduceOp::min ? -0.0 : 0.0);
      check_example(type, op, {-0.0, 0.0}, op == ReduceOp::min ? -0.0 : 0.0);
    }
    check_example(type, ReduceOp::sum, {infinity, -infinity}, nan);
  }
}

TEST_P(Reduce, SixteenBitFloatsRoundOnceToEven) {
  check_example(DataType::bfloat16, ReduceOp::sum, {256, 1, 1}, 258);
  check_example(DataType::bfloat16, ReduceOp::sum, {256, 1}, 256);
  check_example(DataType::bfloat16, ReduceOp::sum, {258, 1}, 260);
  check_example(DataType::float16, ReduceOp::sum, {2048, 1, 1}, 2050);
  check_example(DataType::float16, ReduceOp::sum, {2050, 1}, 2052);
  check_example(DataType::float16, ReduceOp::sum, {65504, 15}, 65504);
  check_example(DataType::float16, ReduceOp::sum, {65504, 16}, infinity);
}

TEST_P(Reduce, AvgOfSixteenBitFloatsKeepsTheirWholeRange) {
  for (const std::size_t inputs : {2, 3, 7, 64}) {
    for (const double value : {65504.0, 0x1p-24}) {
      check_example(DataType::float16, ReduceOp::avg, std::vector(inputs, value), value);
    }
    for (const double value : {-0x1.FEp127, 0x1p-133}) {
      check_example(DataType::bfloat16, ReduceOp::avg, std::vector(inputs, value), value);
    }
  }
}

TEST_P(Reduce, MatchesTheReferenceOnRandomData) {
  std::uint64_t seed = 0;
  for (const DataType type : test::all_types) {
    for (const std::size_t size : {1, 2, 3, 4, 7, 17}) {
      std::vector<Bytes> inputs(size);
      for (Bytes& input : inputs) input = test::random_values(type, 1023, ++seed);
      check_every_op(type, inputs);
      for (Bytes& input : inputs) input = test::random_bytes(1023 * size_of(type), ++seed);
      check_every_op(type, inputs);
      for (Bytes& input : inputs) input = test::random_special_values(type, 1023, ++seed);
      check_every_op(type, inputs);
    }
  }
}

TEST_P(Reduce, MatchesTheReferenceOnEveryPairOfSpecialValues) {
  for (const DataType type : test::all_types) {
    const Bytes special = test::special_values(type);
    const auto repeated = [&](std::size_t offset) {
      Bytes elements(511 * size_of(type));
      for (std::size_t at = 0; at < elements.size(); ++at)
        elements[at] = special[offset + at % size_of(type)];
      return elements;
    };
    for (std::size_t first = 0; first < special.size(); first += size_of(type)) {
      for (std::size_t second = 0; second < special.size(); second += size_of(type)) {
        check_every_op(type, {repeated(first), repeated(second)});
      }
    }
  }
}

TEST_P(Reduce, MatchesTheReferenceOnEverySixteenBitPattern) {
  for (const DataType type : {DataType::float16, DataType::bfloat16}) {
    const Bytes patterns = every_pattern(type);
    Bytes neighbours = patterns;
    std::ranges::rotate(neighbours, neighbours.begin() + 2);
    check_every_op(type, {patterns});
    check_every_op(type, {patterns, neighbours});
    check_every_op(type, {test::random_bytes(patterns.size(), 1), patterns});
    check_every_op(type, {patterns, test::random_values(type, patterns.size() / 2, 2), neighbours});
  }
}

TEST_P(Reduce, MatchesTheReferenceOnEveryPairOfFloat8s) {
  std::vector<Bytes> pairs(2);
  for (int both = 0; both < 1 << 16; ++both) {
    pairs[0].push_back(static_cast<std::byte>(both >> 8));
    pairs[1].push_back(static_cast<std::byte>(both));
  }
  for (const DataType type : {DataType::float8_e4m3, DataType::float8_e5m2}) check_every_op(type, pairs);
  check_example(DataType::float8_e4m3, ReduceOp::sum, {16, 1, 1}, 18);
  check_example(DataType::float8_e4m3, ReduceOp::sum, {448, 16}, 448);
  check_example(DataType::float8_e4m3, ReduceOp::sum, {-448, -18}, nan);
  check_example(DataType::float8_e4m3, ReduceOp::avg, {448, 448}, 448);
  check_example(DataType::float8_e5m2, ReduceOp::sum, {57344, 4096}, infinity);
}

TEST_P(Reduce, AWeightedSumRoundsEachProductAndThenOnce) {
  const std::array<float, 3> some = {0.3F, -1.7F, 1e-3F};
  const std::array<float, 3> with_nan = {1, std::bit_cast<float>(0x7FFFFFFF), 1};
  for (const DataType type : {DataType::float16, DataType::bfloat16, DataType::float32}) {
    for (const std::size_t count : {1, 31, 200}) {
      for (const auto& weights : {some, with_nan}) {
        const std::array inputs = {test::random_values(type, count, 1),
                                   test::random_special_values(type, count, 2),
                                   test::random_values(type, count, 3)};
        std::vector<Term> terms;
        std::vector<double> sums(count);
        for (std::size_t index = 0; index < inputs.size(); ++index) {
          terms.push_back({inputs[index].data(), weights[index]});
          for (std::size_t at = 0; at < count; ++at) {
            const float sum = static_cast<float>(sums[at]) +
                              static_cast<float>(test::element_at(type, inputs[index], at) * weights[index]);
            sums[at] = std::isnan(sum) ? nan : sum;
          }
        }
        Bytes out(count * size_of(type));
        weighted_sum(type, terms, count, out.data());
        EXPECT_EQ(test::difference(type, out, test::to_elements(type, sums)), "");
      }
    }
  }
}

TEST_P(Reduce, QuantizedValuesAreTheNearestOf255Steps) {
  for (const double scale : {1e-36, 1.0, 1e37}) {
    const std::size_t count = 2 * QuantizedBlock::size + 7;
    const Bytes random = test::random_values(DataType::float32, count, 5);
    std::vector<float> values(count);
    for (std::size_t at = 0; at < count; ++at)
      values[at] = static_cast<float>(test::element_at(DataType::float32, random, at) * scale);
    values[QuantizedBlock::size] = std::numeric_limits<float>::infinity();
    std::array<QuantizedBlock, 3> blocks;
    std::vector<float> back(count + 1, 9);
    quantize(DataType::float32, std::as_bytes(std::span(values)).data(), count, 1, blocks.data());
    dequantize(DataType::float32, blocks.data(), count, std::as_writable_bytes(std::span(back)).data());
    for (std::size_t at = 0; at < count; ++at) {
      if (at / QuantizedBlock::size == 1) {
        EXPECT_TRUE(std::isnan(back[at]));
      } else {
        EXPECT_NEAR(back[at], values[at], 2 * scale / 253) << at;
      }
    }
    EXPECT_EQ(back[count], 9);
  }
}

TEST_P(Reduce, AvgIsATrueDivision) {
  for (const double divisor : {1, 3, 7, 49, 255, 256, 1000003}) {
    check({DataType::int8, ReduceOp::avg, divisor}, {every_pattern(DataType::int8)});
    check({DataType::uint8, ReduceOp::avg, divisor}, {every_pattern(DataType::uint8)});
    for (const DataType type : test::all_types) {
      check({type, ReduceOp::avg, divisor}, {test::random_values(type, 1023, 3)});
      check({type, ReduceOp::avg, divisor}, {test::random_special_values(type, 1023, 4)});
    }
  }
  for (const DataType type : test::float_types) {
    check({type, ReduceOp::avg, 0.875},
          {test::random_values(type, 1023, 5), test::random_values(type, 1023, 6)});
  }
}

/// Three inputs and two spare arrays lie in one arena, at random alignments and with random bytes between
/// them. The result goes to any of the five, and a side copy may go to another. Nothing else may change.
TEST_P(Reduce, WritesOnlyItsOutputsAtAnyCountAlignmentAndAliasing) {
  std::vector<std::size_t> counts(70);
  std::iota(counts.begin(), counts.end(), 0);
  counts.insert(counts.end(), {127, 128, 129, 255, 256, 257, 341, 511, 512, 513});
  std::uint64_t seed = 0;
  for (const DataType type : test::all_types) {
    for (const ReduceOp op : test::ops_for(type)) {
      for (const std::size_t count : counts) {
        const std::size_t bytes = count * size_of(type);
        const std::size_t stride = bytes + 256;
        const Bytes dice = test::random_bytes(9, ++seed);
        const auto roll = [&](std::size_t die) { return static_cast<std::size_t>(dice[die]); };
        const auto offset = [&](std::size_t slot) {
          return slot * stride + 64 + roll(slot) % 16 * size_of(type);
        };
        Bytes arena = test::random_bytes(5 * stride, ++seed);
        std::vector<Bytes> inputs;
        std::vector<const std::byte*> pointers;
        for (std::size_t slot = 0; slot <= roll(5) % 3; ++slot) {
          pointers.push_back(&arena[offset(slot)]);
          inputs.emplace_back(pointers.back(), pointers.back() + bytes);
        }
        const std::size_t out = roll(6) % 5;
        const Bytes result = test::reference_reduce(type, op, inputs, 3);
        Bytes expected = arena;
        std::ranges::copy(result, &expected[offset(out)]);
        const std::size_t refilled = roll(7) % 5;
        const Bytes refill = test::random_bytes(bytes + 1, ++seed);
        SideCopy copy;
        if (refilled != out && roll(8) % 2 == 0) {
          copy = {&arena[offset(refilled)], refill.data()};
          std::copy_n(refill.begin(), bytes, &expected[offset(refilled)]);
        }

        reduce({type, op, 3}, pointers, count, &arena[offset(out)], copy);
        ASSERT_EQ(test::difference(type, arena, expected), "")
            << describe({type, op, 3}, inputs.size()) << ", count " << count << ", slot " << out;
      }
    }
  }
}

TEST_P(Reduce, CopiesInStepReadEachByteBeforeTheyOverwriteIt) {
  constexpr std::size_t stride = 301;
  for (std::size_t bytes = 0; bytes < stride; ++bytes) {
    Bytes arena = test::random_bytes(5 * stride, bytes);
    Bytes expected = arena;
    const auto copy = [&](bool is_made, std::size_t to, std::size_t from) -> SideCopy {
      if (!is_made) return {};
      std::copy_n(&arena[from * stride], bytes, &expected[to * stride]);
      return {&arena[to * stride], &arena[from * stride]};
    };
    copy_in_step(copy(true, 0, 1), copy(bytes % 2 == 0, 1, 2), copy(bytes % 3 == 0, 3, 4), bytes);
    ASSERT_EQ(test::difference(DataType::uint8, arena, expected), "") << bytes;
  }
}

TEST_P(Reduce, ReadsNothingPastTheLastElement) {
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  void* const mapping = ::mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(mapping, MAP_FAILED);
  const std::shared_ptr<void> owner(mapping, [page](void* start) { ::munmap(start, 2 * page); });
  std::byte* const end = static_cast<std::byte*>(mapping) + page;
  ASSERT_EQ(::mprotect(end, page, PROT_NONE), 0);
  for (const DataType type : test::all_types) {
    for (std::size_t count = 0; count < 300; ++count) {
      const Bytes values = test::random_values(type, count, count);
      std::byte* const data = end - values.size();
      std::ranges::copy(values, data);
      reduce({type, ReduceOp::max}, std::array<const std::byte*, 2>{data, data}, count, data);
      ASSERT_EQ(test::difference(type, {data, end}, values), "");
    }
  }
}

TEST_P(Reduce, IgnoresAndRestoresTheCallersFloatingPointMode) {
  for (const DataType type : test::float_types) {
    const std::vector inputs = {test::random_special_values(type, 1023, 1),
                                test::random_special_values(type, 1023, 2)};
    const Bytes expected = test::reference_reduce(type, ReduceOp::sum, inputs, 1);
    std::fenv_t saved;
    std::fegetenv(&saved);
    std::fesetround(FE_UPWARD);
#if defined(__x86_64__)
    _mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
#endif
    const Bytes actual = run({type, ReduceOp::sum}, inputs);
    const volatile float tiny = 0x1p-30F;
    const volatile float rounded = 1 + tiny;
    std::fesetenv(&saved);
    EXPECT_EQ(test::difference(type, actual, expected), "") << to_string(type);
    EXPECT_TRUE(rounded > 1) << "the caller no longer rounds upward";
  }
}

}  // namespace
}  // namespace collectives::detail
