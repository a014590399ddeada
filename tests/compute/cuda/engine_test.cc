// The shared suite on a GPU and on its emulation, and what only the CUDA engine promises.
#include "compute/cuda/engine_test.h"

#include <collectives/error.h>
#include <cuda.h>

#include <cmath>
#include <future>
#include <numeric>

#include "cuda/gpu.h"

namespace collectives::compute::test {
namespace {

/// What two bfloat16 parts keep of a float32.
constexpr double two_parts_error = 0x1p-17;

ComputeDevice open_last_gpu() {
  return ComputeDevice(Device::cuda(std::max(detail::load_cuda().device_count - 1, 0)));
}

ComputeDevice open_emulation() {
  const detail::Cuda* const cuda = detail::load_cuda().cuda;
  if (cuda == nullptr || !cuda->properties(0).name.starts_with("Stand-in")) {
    throw Error(ErrorCode::unavailable,
                "run these through ctest, which puts the emulation in LD_LIBRARY_PATH");
  }
  return open_last_gpu();
}

const DeviceCase emulated{.name = "cuda",
                          .open = open_emulation,
                          .required = true,
                          .counts_allocations = false,
                          .bfloat16_activation_error = two_parts_error,
                          .quantized_weight_error = float16_error,
                          .float16_attention_error = float16_error};
const DeviceCase hardware{.name = "cuda",
                          .open = open_last_gpu,
                          .large = true,
                          .bfloat16_activation_error = two_parts_error,
                          .quantized_weight_error = float16_error,
                          .float16_attention_error = float16_error};

/// Each row has a magnitude of its own.
void check_product(ComputeDevice& device, Random& random, DataType type, const Floats& magnitudes,
                   std::size_t outputs, std::size_t inputs) {
  SCOPED_TRACE(testing::Message() << to_string(type) << " " << magnitudes.size() << " x " << inputs << " to "
                                  << outputs);
  Floats x;
  for (const float limit : magnitudes)
    std::ranges::copy(random_floats(random, inputs, limit), std::back_inserter(x));
  const Rounded stored(random_floats(random, outputs * inputs), type);
  const Weights weights = upload_weights(device, stored, inputs);
  const Guarded in(device, magnitudes.size(), inputs, 4, x);
  const Guarded out(device, magnitudes.size(), outputs, 1);
  device.multiply(in.view, weights, out.view);
  expect_near(out.read(), slow_multiply(x, stored.values, inputs, {}, {},
                                        type == DataType::bfloat16 ? two_parts_error : 0));
}

/// Holds up a stream, as a long kernel would, until it is destroyed.
class Stall {
 public:
  explicit Stall(Stream stream) {
    const auto wait = [](void* opened) {
      std::unique_ptr<std::future<void>>(static_cast<std::future<void>*>(opened))->wait();
    };
    detail::SharedLibrary library = detail::load_cuda().runtime;
    const auto launch = reinterpret_cast<decltype(&cudaLaunchHostFunc)>(library.symbol("cudaLaunchHostFunc"));
    EXPECT_EQ(launch(detail::cuda_stream(stream), wait, new std::future<void>(open_.get_future())),
              cudaSuccess);
  }

 private:
  std::promise<void> open_;
};

TEST_P(CudaEngine, MultipliesAFewAlignedRows) {
  for (const DataType type : weight_types) {
    for (std::size_t rows = 1; rows <= 5; ++rows) {
      for (const std::size_t inputs : {8, 576, 1032})
        check_product(device(), random_, type, Floats(rows, 1), pick(random_, 1, 19), inputs);
    }
  }
}

TEST_P(CudaEngine, KeepsActivationsFarOutsideTheRangeOfFloat16) {
  for (const DataType type : weight_types)
    check_product(device(), random_, type, {1e-30F, 1e-7F, 0, 1, 7e4F, 1e36F}, 9, 40);
}

TEST_P(CudaEngine, AnOutlierOrAnInfinitySpoilsNoOtherActivation) {
  const Floats x{0x1p20F, 0x1.0002p-6F, INFINITY, 1, NAN, 1, 3.4e38F, 0, 0, 0};
  for (const DataType type : weight_types) {
    const Weights weights = upload_weights(device(), Rounded({0, 1, 0.5F, 0}, type), 2);
    const Guarded in(device(), 5, 2, 0, x);
    const Guarded out(device(), 5, 2, 0);
    device().multiply(in.view, weights, out.view);
    const Floats got = out.read();
    expect_same_bits({got[0], got[1], got[3], got[8]}, {x[1], 0x1p19F, INFINITY, 0});
    EXPECT_TRUE(std::isnan(got[5]));
    EXPECT_NEAR(got[7], 1.7e38, 1.7e38 * two_parts_error);
  }
}

TEST_P(CudaEngine, MultipliesInPiecesWhatExceedsTheWorkspace) {
  // Two parts of five such rows take 80 MiB.
  constexpr std::size_t inputs = std::size_t{1} << 22;
  const Weights weights = upload_weights(device(), Rounded(Floats(inputs, 2), DataType::bfloat16), inputs);
  const Tensor x = device().allocate({5, inputs});
  const Matrix in(x.data, 5, inputs);
  for (std::size_t row = 0; row < 5; ++row) {
    const Floats value{static_cast<float>(row) + 1};
    device().copy(value, {in.data() + (row + 1) * inputs - 1, 1, DataType::float32, device().device()});
  }
  const Guarded out(device(), 5, 1, 2, Floats(5, 100));
  device().multiply(in, weights, out.view, {.accumulate = true});
  expect_same_bits(out.read(), {102, 104, 106, 108, 110});
  expect_refused("at most 4194304 inputs", [&] { device().make_weights(1, inputs + 1, DataType::bfloat16); });
}

TEST_P(CudaEngine, ABadIndexSkipsOnlyItsRowAndIsReportedOnce) {
  const KvCache cache = device().make_kv_cache({2, 100, 1, 1});
  const Guarded in(device(), 2, 1, 0, {5, 6});
  const Guarded out(device(), 2, 1, 0, {7, 8});
  const Tensor sequences = upload(device(), Indices{0, 1});
  const Tensor positions = upload(device(), Indices{100, 0});
  device().attend(in.view, in.view, in.view, sequences.data, positions.data, cache, out.view);
  expect_refused("position 100 is out of range: the cache has 100 positions", [&] {
    Indices ignored(2);
    device().copy(positions.data, ignored);
  });
  expect_same_bits(out.read(), {7, 6});
}

TEST_P(CudaEngine, UploadsAndReplaysDoNotWaitForTheStream) {
  constexpr std::size_t steps = 100;
  const Tensor inbox = device().allocate({1});
  const Tensor history = device().allocate({steps});
  const Matrix newest(inbox.data, 1, 1);
  const Recording silu_times_itself =
      device().record([&] { device().gated_activation(newest, newest, newest); });
  silu_times_itself.replay();
  device().synchronize();
  Floats sent(steps);
  std::iota(sent.begin(), sent.end(), 1);
  {
    const Stall stall(device().stream());
    for (std::size_t step = 0; step < steps; ++step) {
      device().copy(Floats{sent[step]}, inbox.data);
      silu_times_itself.replay();
      device().copy(inbox.data, {static_cast<float*>(history.data.data()) + step, 1, DataType::float32,
                                 device().device()});
    }
  }
  expect_near(download(history), slow_gated_activation(sent, sent));
}

TEST_P(CudaEngine, AFullRingWaitsForItsOldestCopy) {
  const Floats sent = random_floats(random_, 1'500'000);
  const Tensor tensor = device().allocate({std::ssize(sent)});
  std::future<void> copied;
  {
    const Stall stall(device().stream());
    copied = std::async(std::launch::async, [&] { device().copy(sent, tensor.data); });
    EXPECT_EQ(copied.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  }
  copied.get();
  EXPECT_TRUE(download(tensor) == sent);
}

TEST_P(CudaEngine, OtherThreadsWorkOnDuringARecordingAndStayOutOfIt) {
  const Weights identity = upload_weights(device(), Rounded({1}, DataType::float16), 1);
  const Tensor one = upload(device(), Floats{1});
  const Tensor recorded = device().allocate({1});
  const Tensor direct = device().allocate({1});
  const auto add_one = [&](const Tensor& to) {
    device().multiply({one.data, 1, 1}, identity, {to.data, 1, 1}, {.accumulate = true});
  };
  Tensor dropped = device().allocate({1});
  add_one(direct);
  const Recording recording = device().record([&] {
    add_one(recorded);
    dropped = {};
    std::async(std::launch::async, [&] {
      add_one(direct);
      EXPECT_EQ(download(upload(device(), download(direct))), Floats{2});
      add_one(direct);
    }).get();
    add_one(recorded);
  });
  recording.replay();
  EXPECT_EQ(download(recorded), Floats{2});
  EXPECT_EQ(download(direct), Floats{3});
}

TEST_P(CudaEngine, ARecordingTakesInOtherRecordingsAndWorkOnItsStream) {
  const Stream stream = device().stream();
  const Tensor a = upload(device(), Floats{1});
  const Tensor b = device().allocate({1});
  const Tensor c = device().allocate({1});
  const Recording inner = device().record([&] { device().copy(a.data, b.data); });
  const Recording outer = device().record([&] {
    inner.replay();
    detail::load_cuda().cuda->copy(c.data.data(), b.data.data(), sizeof(float), stream);
  });
  device().copy(Floats{4}, a.data);
  EXPECT_EQ(download(b), Floats{0});
  outer.replay();
  EXPECT_EQ(download(c), Floats{4});
  device().record([] {}).replay();
}

TEST_P(CudaEngine, RefusesWhatAGraphCannotHoldAndCarriesOn) {
  const Tensor tensor = upload(device(), Floats{1});
  const Weights weights = device().make_weights(1, 1, DataType::float32);
  const std::function<void()> calls[] = {[&] { device().allocate({1}); },
                                         [&] { device().synchronize(); },
                                         [&] { device().copy(Floats{2}, tensor.data); },
                                         [&] { download(tensor); },
                                         [&] { device().write_rows(weights, 0, Floats{2}); },
                                         [&] { device().record([] {}); }};
  for (const auto& call : calls) expect_refused("inside record()", [&] { device().record(call); });
  EXPECT_EQ(download(tensor), Floats{1});
}

TEST_P(CudaEngine, LeavesAThreadsContextAsItWas) {
  struct Driver {
    detail::SharedLibrary library = detail::load_cuda().driver;
    COLLECTIVES_IMPORT(cuCtxGetCurrent);  // NOLINT(readability-identifier-naming)
  };
  const auto context = [] {
    CUcontext current = nullptr;
    EXPECT_EQ(Driver().cuCtxGetCurrent(&current), CUDA_SUCCESS);
    return current;
  };
  // A new thread has none, or in the emulation that of device 0.
  std::async(std::launch::async, [&] {
    const auto* const before = context();
    {
      ComputeDevice own = GetParam().open();
      TinyNetwork network(own, DataType::float16, 4);
      network.load({1}, {0}, {0});
      own.record([&] {
           network.step();
           EXPECT_EQ(context(), before);
         })
          .replay();
      network.logits();
    }
    EXPECT_EQ(context(), before);
  }).get();
}

TEST_P(CudaEngine, SaysWhatItCannotHaveAndCarriesOn) {
  const auto expect_error = [](ErrorCode code, std::string_view text, const std::function<void()>& call) {
    try {
      call();
      ADD_FAILURE() << "no error about: " << text;
    } catch (const Error& error) {
      EXPECT_TRUE(error.code() == code && std::string_view(error.what()).find(text) != std::string_view::npos)
          << error.what();
    }
  };
  expect_error(ErrorCode::unavailable, "cuda:999: the visible GPUs are",
               [] { ComputeDevice("cuda:999").synchronize(); });
  expect_error(ErrorCode::system, "allocate 4503599627370496 bytes",
               [&] { device().allocate({std::int64_t{1} << 50}); });
  EXPECT_EQ(download(upload(device(), Floats{3})), Floats{3});
}

INSTANTIATE_TEST_SUITE_P(Emulated, CudaEngine, ::testing::Values(emulated), device_case_name);
INSTANTIATE_TEST_SUITE_P(Gpu, CudaEngine, ::testing::Values(hardware), device_case_name);
INSTANTIATE_TEST_SUITE_P(Emulated, ComputeSuite, ::testing::Values(emulated), device_case_name);
INSTANTIATE_TEST_SUITE_P(Gpu, ComputeSuite, ::testing::Values(hardware), device_case_name);

}  // namespace
}  // namespace collectives::compute::test
