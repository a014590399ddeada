// Attention's two kinds of kernel, and the hand-over between them.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "compute/cuda/engine_test.h"

namespace collectives::compute::test {
namespace {

constexpr DataType cache_types[] = {DataType::float32, DataType::float16};

struct Batch {
  Batch& add(std::int32_t sequence, std::int32_t first, std::int32_t rows) {
    for (std::int32_t row = 0; row < rows; ++row) {
      sequences.push_back(sequence);
      positions.push_back(first + row);
    }
    return *this;
  }

  Indices sequences;
  Indices positions;
};

struct Operands {
  Floats queries;
  Floats keys;
  Floats values;
};

/// Gives one cache and its float64 twin the same batches.
struct Trial {
  /// The queries are exact in the cache's type, so that rounding them hides no other error.
  Operands draw(const Batch& batch) {
    const std::size_t count = batch.positions.size() * width;
    return {Rounded(random_floats(random, count * group, 2), shape.type).values,
            random_floats(random, count, 2), random_floats(random, count)};
  }

  Floats attend(
      const Batch& batch, const Operands& given, const std::function<void()>& before_reading = [] {}) {
    const std::size_t rows = batch.positions.size();
    const Guarded queries(device, rows, width * group, 1, given.queries);
    const Guarded keys(device, rows, width, 2, given.keys);
    const Guarded values(device, rows, width, 0, given.values);
    const Guarded out(device, rows, width * group, 3, Floats(given.queries.size(), 7));
    const Tensor of = upload(device, batch.sequences);
    const Tensor at = upload(device, batch.positions);
    device
        .record(
            [&] { device.attend(queries.view, keys.view, values.view, of.data, at.data, cache, out.view); })
        .replay();
    before_reading();
    return out.read();
  }

  /// Beside a float16 cache, tensor cores round each weight, and no value exceeds 1.
  Answers answers(const Batch& batch, const Operands& given) {
    Answers exact = slow.attend(given.queries, given.keys, given.values, batch.sequences, batch.positions);
    if (shape.type == DataType::float16 && batch.positions.size() >= 32) {
      for (Expected& answer : exact) answer.slack += float16_error;
    }
    return exact;
  }

  void check(const Batch& batch, const Operands& given) {
    SCOPED_TRACE(testing::Message() << to_string(shape.type) << ", " << batch.positions.size()
                                    << " rows, heads of " << shape.head_size << " in groups of " << group);
    expect_near(attend(batch, given), answers(batch, given));
  }
  void check(const Batch& batch) { check(batch, draw(batch)); }

  ComputeDevice& device;
  Random& random;
  KvCacheShape shape;
  std::size_t group;
  std::size_t width = shape.kv_heads * shape.head_size;
  KvCache cache = device.make_kv_cache(shape);
  SlowCache slow{shape};
};

TEST_P(CudaEngine, AttendsInOneShareAndInMany) {
  // So many heads leave one share, of up to three tiles.
  for (const KvCacheShape& shape :
       {KvCacheShape{1, 71, 15, 3}, {1, 71, 1, 130}, {1, 71, 1, 260, DataType::float16}}) {
    Trial trial{device(), random_, shape, 1};
    trial.check(Batch().add(0, 0, 70));
    trial.check(Batch().add(0, 70, 1));
  }
  // Every share is used, and the first two twice. Positions never written hold zeros.
  Trial trial{device(), random_, {1, 2100, 1, 5}, 1};
  trial.check({Indices(7), {3, 40, 1030, 1500, 2040, 2050, 2090}});
  trial.check(Batch().add(0, 2099, 1));
}

TEST_P(CudaEngine, AttendsToAPromptInPiecesOnTensorCores) {
  for (const DataType type : cache_types) {
    // The second piece ends in the cache's last tile, which is the first of a pair.
    for (const KvCacheShape& shape :
         {KvCacheShape{2, 71, 2, 64, type}, {2, 71, 1, 128, type}, {2, 71, 1, 37, type}}) {
      Trial trial{device(), random_, shape, shape.head_size == 37 ? 3U : 1U};
      trial.check(Batch().add(1, 0, 33));
      Batch backwards = Batch().add(1, 33, 37);
      std::ranges::reverse(backwards.positions);
      trial.check(backwards);
      trial.check(Batch().add(1, 70, 1));
    }
  }
}

// The other kernel would mend a NaN unseen, so this tells the two apart by what they round.
TEST_P(CudaEngine, TensorCoresTakeEveryQueryOfAPromptWhateverIsStale) {
  for (const std::size_t head_size : {40, 100}) {
    Trial trial{device(), random_, {1, 128, 1, head_size, DataType::float16}, 2};
    const Batch stale = Batch().add(0, 70, 3).add(0, 127, 1);
    trial.attend(stale, {Floats(8 * head_size), Floats(4 * head_size, NAN), Floats(4 * head_size, INFINITY)});
    const Batch prompt = Batch().add(0, 0, 70);
    Operands given = trial.draw(prompt);
    const Floats got = trial.attend(prompt, given);
    expect_near(got, trial.answers(prompt, given));
    for (float& query : given.queries) query *= 1 + 0x1p-13F;
    expect_same_bits(trial.attend(prompt, given), got);
  }
}

TEST_P(CudaEngine, AttendsToPromptsAndSingleRowsInOneBatch) {
  for (const DataType type : cache_types) {
    // Blocks of 64 queries end inside rows. The first and the third hold one sequence each.
    Trial trial{device(), random_, {4, 60, 1, 32, type}, 3};
    trial.check(Batch().add(2, 0, 30).add(0, 0, 1).add(1, 0, 36).add(3, 0, 1));
  }
}

TEST_P(CudaEngine, AnInfiniteValueSpoilsNoEarlierRowOfAPrompt) {
  for (const DataType type : cache_types) {
    // One share, and then two.
    for (const std::size_t capacity : {32, 33}) {
      Trial trial{device(), random_, {1, capacity, 1, 32, type}, 1};
      const Batch prompt = Batch().add(0, 0, 32);
      Operands given = trial.draw(prompt);
      Answers expected = trial.answers(prompt, given);
      given.values[30 * 32 + 5] = INFINITY;
      given.keys[31 * 32] = NAN;
      Floats got = trial.attend(prompt, given);
      EXPECT_EQ(got[30 * 32 + 5], INFINITY);
      EXPECT_TRUE(std::isnan(got.back()));
      got.resize(30 * 32 + 5);
      expected.resize(got.size());
      expect_near(got, expected);
    }
  }
}

TEST_P(CudaEngine, APromptKeepsOperandsFarOutsideTheRangeOfFloat16) {
  for (const DataType type : cache_types) {
    Trial trial{device(), random_, {1, 32, 1, 32, type}, 1};
    const Batch prompt = Batch().add(0, 0, 32);
    Operands given = trial.draw(prompt);
    const bool wide = type == DataType::float32;
    for (float& query : given.queries) query *= wide ? 0x1p80F : 0x1p17F;
    for (float& key : given.keys) key *= wide ? 0x1p-80F : 0x1p-17F;
    for (float& value : given.values) value *= wide ? 1e30F : 1;
    trial.check(prompt, given);
  }
}

TEST_P(CudaEngine, ABadIndexSkipsOnlyItsRowOfAPrompt) {
  Trial trial{device(), random_, {1, 40, 1, 32}, 1};
  const Batch prompt = Batch().add(0, 0, 33);
  const Operands given = trial.draw(prompt);
  Answers expected = trial.answers(prompt, given);
  std::fill(expected.end() - 32, expected.end(), Expected{7, 0});
  for (const auto& [sequence, position] : {std::pair(0, 40), {0, -1}, {1, 32}}) {
    const Floats got = trial.attend(Batch().add(0, 0, 32).add(sequence, position, 1), given,
                                    [&] { expect_refused("out of range", [&] { device().synchronize(); }); });
    expect_near(got, expected);
  }
}

TEST_P(CudaEngine, AttendsToALongPrompt) {
  const std::int32_t rows = GetParam().large ? 2048 : 130;
  for (const DataType type : cache_types) {
    Trial trial{device(), random_, {1, 2049, 1, 128, type}, 1};
    trial.check(Batch().add(0, 0, rows));
    trial.check(Batch().add(0, rows, 1));
  }
}

}  // namespace
}  // namespace collectives::compute::test
