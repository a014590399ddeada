// What a device promises besides arithmetic.
#include <collectives/error.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "compute/operands.h"
#include "compute/suite.h"

namespace {
std::atomic<std::size_t> allocations{0};
}  // namespace

// Not inlined, or GCC takes free() for the wrong way to release what new returned.
[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  allocations.fetch_add(1, std::memory_order_relaxed);
  return std::malloc(bytes == 0 ? 1 : bytes);
}
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace collectives::compute::test {

void ComputeSuite::SetUp() {
  try {
    device_ = GetParam().open();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unavailable || GetParam().required) throw;
    GTEST_SKIP() << error.what();
  }
}

namespace {

TEST_P(ComputeSuite, AllocatesZerosThatOutliveTheDevice) {
  for (const std::int64_t columns : {0, 5, 40'000}) {
    for (int round = 0; round < 2; ++round) {  // the second may be given what the first wrote
      const Tensor tensor = GetParam().open().allocate({3, columns}, DataType::int32);
      EXPECT_EQ(tensor.shape, (std::vector<std::int64_t>{3, columns}));
      EXPECT_TRUE(tensor.data.device() == device().device());
      const Indices ones(3 * columns, 1);
      Indices got = ones;
      device().copy(tensor.data, got);
      EXPECT_TRUE(got == Indices(ones.size()));
      device().copy(ones, tensor.data);
      device().synchronize();
    }
  }
}

TEST_P(ComputeSuite, Copies) {
  Random random(20);
  for (const std::size_t count : {1, 1001, 1'300'001}) {
    const Floats sent = random_floats(random, count);
    Floats reused = sent;
    const Tensor first = upload(device(), reused);
    reused.assign(count, 0);
    const Tensor second = device().allocate({static_cast<std::int64_t>(count)});
    device().copy(first.data, second.data);
    device().copy(second.data, second.data);
    device().copy(second.data, reused);
    Floats got(count);
    device().copy(reused, got);
    EXPECT_TRUE(got == sent) << count;
  }
}

TEST_P(ComputeSuite, WeightsOutliveTheDeviceThatMadeThem) {
  const Weights weights = [] {
    ComputeDevice maker = GetParam().open();
    Weights made = upload_weights(maker, Rounded(Floats(40 * 1000, 0.5F), DataType::float32), 1000);
    maker.synchronize();
    return made;
  }();
  const Guarded in(device(), 1, 1000, 0, Floats(1000, 2));
  const Guarded out(device(), 1, 40, 0);
  device().multiply(in.view, weights, out.view);
  expect_same_bits(out.read(), Floats(40, 1000));
}

TEST_P(ComputeSuite, EmptyBatchesDoNothing) {
  TinyNetwork network(device(), DataType::float16, 4);
  network.load({}, {}, {});
  network.step();
  EXPECT_TRUE(network.logits().empty());
}

TEST_P(ComputeSuite, RefusesIndicesOutOfRangeAndCarriesOn) {
  const Tensor table = upload(device(), Floats{1, 2, 3, 4});
  const KvCache cache = device().make_kv_cache({2, 2, 1, 2});
  const Guarded in(device(), 1, 2, 0, {5, 6});
  const Tensor zero = upload(device(), Indices{0});
  const Guarded out(device(), 1, 2, 3, {7, 8});
  const auto refused = [&](std::int32_t index, const std::function<void()>& call) {
    expect_refused(std::to_string(index), [&] {
      call();
      device().synchronize();
    });
  };
  const auto attend = [&](const Tensor& sequences, const Tensor& positions) {
    device().attend(in.view, in.view, in.view, sequences.data, positions.data, cache, out.view);
  };
  for (const std::int32_t index : {-1, 2, 2'147'483'647}) {
    const Tensor bad = upload(device(), Indices{index});
    refused(index, [&] { device().embed(table.data, bad.data, out.view); });
    refused(index, [&] { attend(bad, zero); });
    refused(index, [&] { attend(zero, bad); });
  }
  attend(zero, zero);
  expect_near(out.read(), {{5, 1e-6}, {6, 1e-6}});
}

TEST_P(ComputeSuite, ARecordingRunsOnlyWhenReplayedAndSeesNewInputs) {
  TinyNetwork direct(device(), DataType::bfloat16, 4);
  TinyNetwork replayed(device(), DataType::bfloat16, 4);
  replayed.load({1, 2}, {0, 2}, {0, 0});
  const Recording recording = device().record([&] { replayed.step(); });
  expect_same_bits(replayed.logits(), Floats(2 * TinyNetwork::vocabulary));
  for (std::int32_t position = 0; position < 3; ++position) {
    for (TinyNetwork* network : {&direct, &replayed}) {
      network->load({9 + position, 74 - position}, {0, 2}, {position, position});
    }
    direct.step();
    recording.replay();
    expect_same_bits(replayed.logits(), direct.logits());
  }
}

TEST_P(ComputeSuite, ADecodeStepAllocatesNothing) {
  if (!GetParam().counts_allocations) GTEST_SKIP() << "what this device runs on allocates";
  const std::size_t at_start = allocations;
  TinyNetwork network(device(), DataType::bfloat16, 4);
  const Indices indices{0, 1, 2};
  const Indices zeros(3);
  network.load(indices, indices, zeros);
  const Weights quantized = device().make_weights(3, 256, Quantization::q4_k);
  const Guarded in(device(), 1, 256, 0, Floats(256));
  const Guarded out(device(), 1, 3, 0);
  const Recording recording = device().record([&] { network.step(); });
  const std::size_t before = allocations;
  ASSERT_GT(before, at_start) << "allocations are not being counted";
  network.load(indices, indices, zeros);
  network.step();
  recording.replay();
  device().multiply(in.view, quantized, out.view);
  device().synchronize();
  EXPECT_EQ(allocations.load(), before);
}

TEST_P(ComputeSuite, ThreadsShareADevice) {
  const auto generate = [this](std::int32_t token) {
    ComputeDevice handle = device();
    TinyNetwork network(handle, DataType::float16, 8);
    network.load({token, 1, 2, 3}, Indices(4), {0, 1, 2, 3});
    network.step();
    network.load({token}, {0}, {4});
    const Recording recording = handle.record([&] { network.step(); });
    for (std::int32_t position = 4; position < 6; ++position) {
      network.load({token}, {0}, {position});
      recording.replay();
    }
    return network.logits();
  };
  std::vector<Floats> results(3);
  TaskGroup tasks;
  for (std::int32_t token = 0; token < 3; ++token)
    tasks.run([&, token] { results[token] = generate(token); });
  tasks.wait();
  for (std::int32_t token = 0; token < 3; ++token) expect_same_bits(results[token], generate(token));
}

}  // namespace
}  // namespace collectives::compute::test
