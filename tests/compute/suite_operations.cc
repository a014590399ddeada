// Each operation against its float64 version.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "compute/operands.h"
#include "compute/suite.h"

namespace collectives::compute::test {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

std::string sizes(std::initializer_list<std::size_t> numbers) {
  std::string text = "sizes";
  for (const std::size_t number : numbers) text += " " + std::to_string(number);
  return text;
}

/// Half the time, none.
std::size_t pick_gap(Random& random) { return pick(random, 0, 1) * pick(random, 1, 8); }

double input_error(DataType type) {
  return type == DataType::bfloat16 ? ComputeSuite::GetParam().bfloat16_activation_error : 0;
}

void check_product(ComputeDevice& device, Random& random, DataType type, std::size_t rows,
                   std::size_t outputs, std::size_t inputs) {
  SCOPED_TRACE(sizes({rows, outputs, inputs}) + " " + std::string(to_string(type)));
  const Rounded stored(random_floats(random, outputs * inputs), type);
  const Floats x = random_floats(random, rows * inputs);
  const Floats bias = random_floats(random, pick(random, 0, 1) * outputs);
  const Floats before = random_floats(random, pick(random, 0, 1) * rows * outputs);
  const Weights weights = upload_weights(device, stored, inputs);
  const Tensor offsets = upload(device, bias);
  const Guarded in(device, rows, inputs, pick_gap(random), x);
  const Guarded out(device, rows, outputs, pick_gap(random), before);
  device.multiply(in.view, weights, out.view, {.bias = offsets.data, .accumulate = !before.empty()});
  expect_near(out.read(), slow_multiply(x, stored.values, inputs, bias, before, input_error(type)));
  expect_same_bits(in.read(), x);
}

TEST_P(ComputeSuite, MultipliesAwkwardSizes) {
  Random random(1);
  for (const DataType type : weight_types) {
    for (std::size_t rows = 1; rows <= 14; ++rows) {
      check_product(device(), random, type, rows, pick(random, 1, 100), pick(random, 1, 70));
    }
    check_product(device(), random, type, 1, 1, 1);
    check_product(device(), random, type, 2, 64, 128);
    check_product(device(), random, type, 97, 33, 16);
    check_product(device(), random, type, 17, 5, 2051);
  }
}

TEST_P(ComputeSuite, MultipliesModelSizes) {
  if (!GetParam().large) GTEST_SKIP() << "this device case leaves out the sizes of a real model";
  Random random(2);
  for (const DataType type : weight_types) {
    check_product(device(), random, type, 1, 960, 576);
    check_product(device(), random, type, 8, 576, 1536);
    check_product(device(), random, type, 200, 192, 576);
    check_product(device(), random, type, 3, 40, 14336);
  }
}

TEST_P(ComputeSuite, WeightsKeepExtremeValues) {
  for (const DataType type : weight_types) {
    const Rounded stored({0x1p-24F, -0x1.8p-15F, 65504, infinity, -infinity, not_a_number}, type);
    const Weights weights = upload_weights(device(), stored, 1);
    const Guarded in(device(), 1, 1, 0, {1});
    const Guarded out(device(), 1, 6, 0, Floats(6));
    device().multiply(in.view, weights, out.view);
    const Floats got = out.read();
    expect_same_bits({got.begin(), got.end() - 1}, {stored.values.begin(), stored.values.end() - 1});
    EXPECT_TRUE(std::isnan(got.back()));
  }
}

TEST_P(ComputeSuite, WeightsStartAsZerosAndAreWrittenInAnyPieces) {
  Random random(3);
  constexpr std::size_t outputs = 101;
  constexpr std::size_t inputs = 131;
  for (const DataType type : weight_types) {
    const Weights weights = device().make_weights(outputs, inputs, type);
    EXPECT_TRUE(weights.outputs() == outputs && weights.inputs() == inputs && weights.type() == type);
    Floats held(outputs * inputs);
    for (int piece = 0; piece < 4; ++piece) {
      const std::size_t first = pick(random, 1, outputs - 1);
      const Rounded rows(random_floats(random, pick(random, 1, outputs - first) * inputs), type);
      device().write_rows(weights, first, rows.stored());
      std::ranges::copy(rows.values, &held[first * inputs]);
    }
    const Floats x = random_floats(random, inputs);
    const Guarded in(device(), 1, inputs, 0, x);
    const Guarded out(device(), 1, outputs, 0);
    device().multiply(in.view, weights, out.view);
    expect_near(out.read(), slow_multiply(x, held, inputs, {}, {}, input_error(type)));
  }
}

TEST_P(ComputeSuite, Embeds) {
  Random random(4);
  for (const DataType type : weight_types) {
    for (const std::size_t columns : {1, 37, 1100}) {
      const Rounded stored(random_floats(random, 9 * columns), type);
      const Indices ids{8, 0, 3, 3, 1, 7, 2, 8, 5, 4};
      Floats expected;
      for (const std::int32_t id : ids)
        std::copy_n(&stored.values[id * columns], columns, std::back_inserter(expected));
      const Tensor table = upload(device(), stored.stored());
      const Tensor rows = upload(device(), ids);
      const Guarded out(device(), ids.size(), columns, pick_gap(random));
      device().embed(table.data, rows.data, out.view);
      expect_same_bits(out.read(), expected);
    }
  }
}

TEST_P(ComputeSuite, Normalises) {
  Random random(5);
  for (const std::size_t columns : {1, 3, 16, 47, 576, 2051}) {
    SCOPED_TRACE(columns);
    const std::size_t rows = pick(random, 2, 6);
    Floats x = random_floats(random, rows * columns, columns % 2 == 0 ? 1e-3F : 1e4F);
    std::fill_n(x.begin(), columns, 0);
    const Floats scale = random_floats(random, columns);
    const Tensor scales = upload(device(), scale);
    const Guarded in(device(), rows, columns, pick_gap(random), x);
    const Guarded out(device(), rows, columns, pick_gap(random));
    for (const Guarded* to : {&out, &in}) {
      device().rms_norm(in.view, scales.data, 1e-5F, to->view);
      expect_near(to->read(), slow_rms_norm(x, scale, 1e-5F));
    }
  }
}

TEST_P(ComputeSuite, Rotates) {
  Random random(6);
  const Indices positions{0, 1, 77, -5, 8191, 131071, 10'000'000};
  for (const std::size_t pairs : {1, 5, 32, 83}) {
    SCOPED_TRACE(pairs);
    const std::size_t columns = 2 * pairs * pick(random, 1, 9);
    const Floats x = random_floats(random, positions.size() * columns);
    const Floats frequencies = random_floats(random, pairs);
    const Tensor at = upload(device(), positions);
    const Tensor rates = upload(device(), frequencies);
    const Guarded heads(device(), positions.size(), columns, pick_gap(random), x);
    const float scale = pairs == 32 ? 1 : 1.14F;
    device().rotate(heads.view, at.data, rates.data, scale);
    expect_near(heads.read(), slow_rotate(x, positions, frequencies, scale));
  }
}

TEST_P(ComputeSuite, Gates) {
  Random random(7);
  for (const std::size_t columns : {2, 15, 64, 3001}) {
    for (std::size_t target = 0; target < 3; ++target) {
      SCOPED_TRACE(sizes({columns, target}));
      Floats g = random_floats(random, 4 * columns, target == 0 ? 100 : 8);
      std::ranges::copy(Floats{0, 1e30F, -1e30F, 1e-20F}, g.begin());
      const Floats u = random_floats(random, 4 * columns);
      const Guarded gate(device(), 4, columns, pick_gap(random), g);
      const Guarded up(device(), 4, columns, pick_gap(random), u);
      const Guarded apart(device(), 4, columns, pick_gap(random));
      const Guarded& out = target == 0 ? apart : target == 1 ? gate : up;
      device().gated_activation(gate.view, up.view, out.view);
      expect_near(out.read(), slow_gated_activation(g, u));
    }
  }
}

TEST_P(ComputeSuite, FindsTheFirstLargestOrNaN) {
  Random random(8);
  for (const std::size_t columns : {1, 2, 17, 64, 1000, 5003}) {
    Floats x;
    Indices expected;
    // Each is put in two places, among values that are all negative.
    for (const float planted : {-1.5F, 0.0F, infinity, not_a_number, -infinity}) {
      Floats row = random_floats(random, columns);
      for (float& value : row) value = planted == -infinity ? planted : value - 3;
      if (std::isnan(planted)) row[0] = infinity;
      const std::size_t last = pick(random, 0, 1) == 0 ? columns - 1 : pick(random, 0, columns - 1);
      const std::size_t first = pick(random, 0, last);
      row[last] = planted;
      row[first] = planted == 0 ? -0.0F : planted;
      expected.push_back(planted == -infinity ? 0 : static_cast<std::int32_t>(first));
      x.insert(x.end(), row.begin(), row.end());
    }
    const Guarded in(device(), expected.size(), columns, pick_gap(random), x);
    Indices got(expected.size(), -1);
    const Tensor out = upload(device(), got);
    device().arg_max(in.view, out.data);
    device().copy(out.data, got);
    EXPECT_EQ(got, expected) << columns << " columns";
  }
}

/// Gives one cache and its float64 twin the same batches.
struct AttentionTrial {
  void check(const Indices& sequences, const Indices& positions, float query_limit = 2) {
    const std::size_t rows = sequences.size();
    const std::size_t width = shape.kv_heads * shape.head_size;
    SCOPED_TRACE(sizes({rows, shape.capacity, shape.kv_heads, group, shape.head_size}));
    const Floats q = random_floats(random, rows * width * group, query_limit);
    const Floats k = random_floats(random, rows * width, 2);
    const Floats v = random_floats(random, rows * width);
    const Guarded queries(device, rows, width * group, pick_gap(random), q);
    const Guarded keys(device, rows, width, pick_gap(random), k);
    const Guarded values(device, rows, width, pick_gap(random), v);
    const Guarded out(device, rows, width * group, pick_gap(random));
    const Tensor of = upload(device, sequences);
    const Tensor at = upload(device, positions);
    device.attend(queries.view, keys.view, values.view, of.data, at.data, cache, out.view);
    expect_near(out.read(), slow.attend(q, k, v, sequences, positions));
  }

  void check_prompt(std::int32_t sequence, std::int32_t first, std::size_t rows, float query_limit = 2) {
    Indices positions(rows);
    std::iota(positions.begin(), positions.end(), first);
    check(Indices(rows, sequence), positions, query_limit);
  }

  ComputeDevice& device;
  Random& random;
  KvCacheShape shape;
  std::size_t group;
  KvCache cache = device.make_kv_cache(shape);
  SlowCache slow{shape,
                 shape.type == DataType::float16 ? ComputeSuite::GetParam().float16_attention_error : 0};
};

TEST_P(ComputeSuite, AttendsOverMixedBatches) {
  Random random(9);
  for (const std::size_t head_size : {1, 7, 32, 64, 80, 128}) {
    AttentionTrial trial{device(), random, {3, 37, pick(random, 1, 3), head_size}, pick(random, 1, 5)};
    Indices lengths(3);
    for (int batch = 0; batch < 3; ++batch) {
      Indices sequences;
      Indices positions;
      for (std::size_t runs = pick(random, 1, 3); runs > 0; --runs) {
        const auto sequence = static_cast<std::int32_t>(pick(random, 0, 2));
        for (std::size_t count = pick(random, 1, 4); count > 0; --count) {
          sequences.push_back(sequence);
          positions.push_back(lengths[sequence]++);
        }
      }
      if (batch == 1) {  // a row then attends to what later rows store
        std::ranges::reverse(sequences);
        std::ranges::reverse(positions);
      }
      trial.check(sequences, positions);
    }
  }
}

TEST_P(ComputeSuite, AttendsWithWideHeadsAndLargeGroups) {
  Random random(10);
  AttentionTrial{device(), random, {1, 3, 1, 512}, 2}.check_prompt(0, 0, 3);
  AttentionTrial{device(), random, {1, 3, 2, 16}, 17}.check_prompt(0, 0, 3);
}

TEST_P(ComputeSuite, AttendsOverALongSequenceAndReusesIt) {
  Random random(11);
  AttentionTrial trial{device(), random, {2, 291, 1, 8}, 1};
  trial.check_prompt(1, 0, 250);
  trial.check_prompt(1, 250, 40, 200);  // scores whose plain exponentials overflow
  trial.check({0, 1}, {0, 290});
  trial.check_prompt(1, 0, 5);
}

TEST_P(ComputeSuite, AttendsToKeysAndValuesRoundedToFloat16) {
  Random random(13);
  for (const std::size_t head_size : {7, 64, 80}) {
    AttentionTrial trial{device(), random, {2, 45, 2, head_size, DataType::float16}, pick(random, 1, 3)};
    trial.check_prompt(1, 0, 35);
    trial.check({0, 1, 1}, {0, 35, 36});
    trial.check({1}, {37});
  }
  AttentionTrial longer{device(), random, {1, 271, 1, 8, DataType::float16}, 1};
  longer.check_prompt(0, 0, 270);
  longer.check({0}, {270});
}

TEST_P(ComputeSuite, AttendsAtModelSizes) {
  if (!GetParam().large) GTEST_SKIP() << "this device case leaves out the sizes of a real model";
  Random random(12);
  AttentionTrial small{device(), random, {2, 200, 3, 64}, 3};
  small.check_prompt(1, 0, 199);
  small.check({1, 0}, {199, 0});
  AttentionTrial longer{device(), random, {1, 1100, 1, 8}, 2};
  longer.check_prompt(0, 0, 1099);
  longer.check({0}, {1099});
  AttentionTrial wide{device(), random, {1, 70, 2, 128}, 4};
  wide.check_prompt(0, 0, 69);
  wide.check({0}, {69});
}

TEST_P(ComputeSuite, AttentionIgnoresLaterPositionsEvenIfTheyAreNaN) {
  const KvCache cache = device().make_kv_cache({1, 4, 1, 1});
  const Guarded queries(device(), 4, 1, 0, {1, 1, 1, 1});
  const Guarded keys(device(), 4, 1, 0, {2, 2, 2, not_a_number});
  const Guarded values(device(), 4, 1, 0, {1, 3, not_a_number, 1});
  const Guarded out(device(), 4, 1, 0, Floats(4));
  const Tensor sequences = upload(device(), Indices(4));
  const Tensor positions = upload(device(), Indices{0, 1, 2, 3});
  device().attend(queries.view, keys.view, values.view, sequences.data, positions.data, cache, out.view);
  const Floats got = out.read();
  expect_near({got[0], got[1]}, {{1, 1e-6}, {2, 1e-6}});
  EXPECT_TRUE(std::isnan(got[2]) && std::isnan(got[3]));
}

}  // namespace
}  // namespace collectives::compute::test
