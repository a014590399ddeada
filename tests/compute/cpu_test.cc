// The suite on each SIMD target, and what only a CPU promises.
#include <hwy/targets.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>

#include "algorithms/reduce/targets.h"
#include "base/pages.h"
#include "compute/cpu/quantized_panels.h"
#include "compute/operands.h"
#include "compute/suite.h"

namespace collectives::compute::test {
namespace {

ComputeDevice open_cpu(const detail::SimdTarget& target, int threads) {
  hwy::SetSupportedTargetsForTest(target.bit);
  const ComputeDevice device("cpu", {.threads = threads});
  hwy::SetSupportedTargetsForTest(0);
  EXPECT_TRUE(device.description().starts_with("cpu (" + std::string(target.name) + ", "))
      << device.description();
  return device;
}

std::vector<DeviceCase> cpu_cases() {
  std::vector<DeviceCase> cases;
  for (const detail::SimdTarget& target : detail::simd_targets()) {
    cases.push_back({.name = std::string(target.name),
                     .open = [target] { return open_cpu(target, 3); },
                     .required = true,
                     .large = cases.empty()});  // the best target, to keep the sanitizers quick
  }
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Cpu, ComputeSuite, ::testing::ValuesIn(cpu_cases()), device_case_name);

constexpr std::size_t prompt_length = 280;

/// The logits of one prompt, given in chunks of at most `most_rows`. Smaller chunks have another sequence's
/// row in front.
Floats logits_in_chunks(ComputeDevice device, DataType type, std::size_t most_rows) {
  Random random(30);
  TinyNetwork network(device, type, prompt_length);
  const bool whole = most_rows == prompt_length;
  Floats all;
  for (std::size_t done = 0; done < prompt_length;) {
    const std::size_t others = whole ? 0 : pick(random, 0, 1);
    Indices tokens(others, 5);
    Indices sequences(others, 0);
    Indices positions(others, 0);
    for (std::size_t left = whole ? most_rows : pick(random, 1, most_rows); left > 0 && done < prompt_length;
         --left, ++done) {
      tokens.push_back(static_cast<std::int32_t>(done * done % TinyNetwork::vocabulary));
      sequences.push_back(1);
      positions.push_back(static_cast<std::int32_t>(done));
    }
    network.load(tokens, sequences, positions);
    network.step();
    const Floats logits = network.logits();
    all.insert(all.end(), logits.data() + others * TinyNetwork::vocabulary, logits.data() + logits.size());
  }
  return all;
}

TEST(CpuCompute, ARowsBitsDependOnNeitherTheBatchNorTheThreads) {
  const std::vector<detail::SimdTarget> targets = detail::simd_targets();
  for (const detail::SimdTarget& target : targets) {
    SCOPED_TRACE(target.name);
    for (const DataType type : weight_types) {
      if (&target != targets.data() && type != DataType::bfloat16) continue;
      const Floats expected = logits_in_chunks(open_cpu(target, 1), type, prompt_length);
      expect_same_bits(logits_in_chunks(open_cpu(target, 5), type, prompt_length), expected);
      expect_same_bits(logits_in_chunks(open_cpu(target, 2), type, 1), expected);
      expect_same_bits(logits_in_chunks(open_cpu(target, 3), type, 30), expected);
    }
  }
}

TEST(CpuCompute, ALongSumHasTheSameBitsAloneAndInABatch) {
  Random random(31);
  constexpr std::size_t inputs = 5000;
  ComputeDevice device("cpu");
  const Weights weights =
      upload_weights(device, Rounded(random_floats(random, 40 * inputs), DataType::bfloat16), inputs);
  const Guarded in(device, 30, inputs, 1, random_floats(random, 30 * inputs));
  const Guarded together(device, 30, 40, 0);
  const Guarded alone(device, 30, 40, 0);
  device.multiply(in.view, weights, together.view);
  for (std::size_t row = 0; row < 30; ++row)
    device.multiply(in.view.row_range(row, 1), weights, alone.view.row_range(row, 1));
  expect_same_bits(alone.read(), together.read());
}

TEST(CpuCompute, AQuantizedProductsBitsDependOnNeitherTheBatchNorTheThreads) {
  Random random(33);
  constexpr std::size_t rows = 102;
  constexpr std::size_t outputs = 70;
  constexpr std::size_t inputs = 512;
  const Floats x = random_floats(random, rows * inputs);
  for (const Quantization format : quantizations) {
    const Quantized stored(random, outputs * inputs, format);
    for (const detail::SimdTarget& target : detail::simd_targets()) {
      SCOPED_TRACE(::testing::Message() << to_string(format) << " " << target.name);
      ComputeDevice one = open_cpu(target, 1);
      const Weights weights = upload_weights(one, stored, inputs);
      const ConstMatrix in(x, rows, inputs);
      Floats together(rows * outputs);
      Floats alone(rows * outputs);
      open_cpu(target, 3).multiply(in, weights, Matrix(together, rows, outputs));
      for (std::size_t row = 0; row < rows; ++row)
        one.multiply(in.row_range(row, 1), weights, Matrix(alone, rows, outputs).row_range(row, 1));
      expect_same_bits(alone, together);
    }
  }
}

/// The suite reaches only the kernels with the dot instructions that this CPU has.
TEST(CpuCompute, AQuantizedProductHasTheSameBitsWithoutDotInstructions) {
  Random random(34);
  constexpr std::size_t rows = 9;
  constexpr std::size_t outputs = detail::panel_width;
  constexpr std::size_t inputs = 512;
  // The first row and the last make the largest sums, in a tile and alone.
  Floats x = random_floats(random, rows * inputs);
  std::fill_n(x.begin(), inputs, 1);
  std::fill_n(x.rbegin(), inputs, -1);
  const ConstMatrix in(x, rows, inputs);
  const std::shared_ptr<detail::Engine> engine = detail::make_cpu_engine(1);

  const auto product = [&](const Quantized& stored, detail::DotInstructions dots) {
    const detail::WeightShape shape{outputs, inputs, DataType::uint8, stored.format};
    const std::shared_ptr<detail::WeightStore> weights = engine->make_weights(shape);
    static_cast<detail::WeightShape&>(*weights) = shape;
    engine->write_rows(*weights, 0, stored.blocks);
    const detail::CpuKernels kernels = detail::choose_cpu_kernels(dots);
    std::vector<detail::ActivationGroup> rounded(x.size() / detail::group_weights);
    kernels.round_activations(in, detail::block_format(stored.format), rounded.data());
    Floats out(rows * outputs);
    kernels.multiply_quantized({in, static_cast<const detail::PackedWeights&>(*weights), 0, 1, nullptr, false,
                                Matrix(out, rows, outputs)},
                               rounded.data());
    return out;
  };
  for (const Quantization format : quantizations) {
    for (const std::optional<std::uint8_t> byte : {std::optional<std::uint8_t>(), {0x80}, {0xFF}}) {
      const Quantized stored(random, outputs * inputs, format, byte);
      for (const detail::SimdTarget& target : detail::simd_targets()) {
        SCOPED_TRACE(::testing::Message() << to_string(format) << " " << target.name);
        hwy::SetSupportedTargetsForTest(target.bit);
        expect_same_bits(product(stored, detail::DotInstructions::never),
                         product(stored, detail::DotInstructions::where_present));
        hwy::SetSupportedTargetsForTest(0);
      }
    }
  }
}

TEST(CpuCompute, TheCallersRoundingModeIsIgnoredAndKept) {
  Random random(32);
  ComputeDevice device("cpu", {.threads = 1});
  const Weights weights = upload_weights(device, Rounded(random_floats(random, 2500), DataType::float32), 50);
  const Guarded in(device, 1, 50, 0, random_floats(random, 50));
  const Guarded out(device, 1, 50, 0);
  device.multiply(in.view, weights, out.view);
  const Floats expected = out.read();
  std::fesetround(FE_UPWARD);
  device.multiply(in.view, weights, out.view);
  const volatile float tiny = 1e-20F;
  const volatile float sum = 1 + tiny;
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(sum > 1);
  expect_same_bits(out.read(), expected);
}

std::size_t resident_pages(void* start, std::size_t bytes) {
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  std::vector<unsigned char> flags((bytes + page - 1) / page);
  EXPECT_EQ(::mincore(start, bytes, flags.data()), 0);
  return std::ranges::count_if(flags, [](unsigned char flag) { return (flag & 1) != 0; });
}

TEST(CpuCompute, ACacheTakesMemoryOnlyForThePositionsWritten) {
  const std::shared_ptr<detail::Engine> engine = detail::make_cpu_engine(1);
  const auto store =
      engine->make_kv_cache({.sequences = 4, .capacity = 32768, .kv_heads = 2, .head_size = 64});
  const auto& cache = static_cast<const detail::PanelCache&>(*store);
  const Floats ones(128, 1);
  Floats out(128);
  const ConstMatrix in(ones, 1, 128);
  const std::int32_t sequence = 2;
  const std::int32_t position = 0;
  engine->attend(in, in, in, &sequence, &position, *store, Matrix(out, 1, 128));
  EXPECT_EQ(out, ones);
  // For each head, a panel of keys lies in up to three pages, and a value in two.
  EXPECT_LE(resident_pages(cache.memory.get(), 8 * cache.head_elements() * sizeof(float)), 10U);
}

TEST(CpuCompute, DroppedWeightsGiveBackTheirMemoryAndSpareTheirNeighbours) {
  constexpr std::size_t bytes = 300'001;
  detail::HugePageArena arena;
  std::vector<std::shared_ptr<void>> parts;
  for (int part = 0; part < 3; ++part) {
    parts.push_back(arena.allocate(bytes));
    std::fill_n(static_cast<char*>(parts.back().get()), bytes, 1);
  }
  parts[1].reset();
  const auto ones_at = [](const void* start) {
    return static_cast<std::size_t>(
        std::count(static_cast<const char*>(start), static_cast<const char*>(start) + bytes, 1));
  };
  EXPECT_EQ(ones_at(parts[0].get()), bytes);
  EXPECT_EQ(ones_at(parts[2].get()), bytes);
  // Pages that were given back read as zeros.
  EXPECT_EQ(ones_at(static_cast<char*>(parts[2].get()) - bytes), 0U);
}

}  // namespace
}  // namespace collectives::compute::test
