// Buffers, stalled streams and graphs, for the tests of what only a GPU has.
#pragma once

#include <future>
#include <numeric>

#include "faults/stage.h"
#include "gpu/rig.h"
#include "gpu/stand_in/hooks.h"

namespace collectives::test {

inline constexpr ReduceOp sum = ReduceOp::sum;

/// Floats on the current device.
class Floats {
 public:
  Floats(std::size_t count, float value)
      : count_(count),
        device_(cuda().current_device()),
        data_(cuda().allocate(count * sizeof value, own_.get(), own_.get())) {
    fill(value);
  }

  operator Buffer() const { return first(count_); }
  Buffer first(std::size_t count) const {
    return {data_.get(), count, DataType::float32, Device::cuda(device_)};
  }
  // These wait for no other stream.
  void fill(float value) {
    const std::vector values(count_, value);
    cuda().copy(data_.get(), values.data(), count_ * sizeof value, own_.get());
    cuda().synchronize(own_.get());
  }
  bool all_are(float value) const {
    std::vector<float> values(count_);
    cuda().copy(values.data(), data_.get(), count_ * sizeof value, own_.get());
    cuda().synchronize(own_.get());
    return values == std::vector(count_, value);
  }

 private:
  detail::OwnedStream own_ = cuda().make_stream();
  std::size_t count_;
  int device_;
  std::shared_ptr<std::byte> data_;
};

/// Holds up a stream, as a long kernel would, until it is destroyed.
class Gate {
 public:
  explicit Gate(Stream stream) {
    const auto wait = [](void* opened) {
      std::unique_ptr<std::future<void>>(static_cast<std::future<void>*>(opened))->wait();
    };
    TestCalls().cudaLaunchHostFunc(static_cast<cudaStream_t>(stream.handle()), wait,
                                   new std::future<void>(open_.get_future()));
  }

 private:
  std::promise<void> open_;
};

class Graph {
 public:
  /// The capture ends even if `calls` throws.
  Graph(Stream stream, const std::function<void()>& calls)
      : stream_(static_cast<cudaStream_t>(stream.handle())) {
    EXPECT_EQ(api_.cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), cudaSuccess);
    cudaGraph_t graph = nullptr;
    try {
      calls();
    } catch (const Error&) {
      api_.cudaStreamEndCapture(stream_, &graph);
      api_.cudaGraphDestroy(graph);
      throw;
    }
    EXPECT_EQ(api_.cudaStreamEndCapture(stream_, &graph), cudaSuccess);
    EXPECT_EQ(api_.cudaGraphInstantiate(&instance_, graph, 0), cudaSuccess);
    api_.cudaGraphDestroy(graph);
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { api_.cudaGraphExecDestroy(instance_); }

  void replay() const { EXPECT_EQ(api_.cudaGraphLaunch(instance_, stream_), cudaSuccess); }

 private:
  TestCalls api_;
  cudaStream_t stream_;
  cudaGraphExec_t instance_ = nullptr;
};

/// A rank with its device current and a stream of its own.
struct GpuRank {
  GpuRank() : world(init()), rank(world.rank()) {
    cuda().set_device(world.device().index());
    owned_stream = cuda().make_stream();
    on.stream = owned_stream.get();
  }

  CallOptions within(std::chrono::milliseconds timeout) const { return {on.stream, timeout}; }
  /// Checks an all_reduce of 16 x 16 ones. On NCCL it also makes the connections that later calls use.
  void expect_sum(Communicator& group) const {
    const Floats ones(16 * 16, 1);
    group.all_reduce(ones, ReduceOp::sum, on);
    group.synchronize();
    EXPECT_TRUE(ones.all_are(static_cast<float>(group.size())));
  }

  detail::OwnedStream owned_stream;
  GroupCoordinator world;
  int rank;
  CallOptions on;
};

struct Job {
  int ranks = 2;
  std::string backend = "nccl";
  std::vector<int> may_die{};
  std::function<Variables(int rank)> variables{};
};

inline void run_job_on(Rig rig, const Job& job, const std::function<void()>& body,
                       std::source_location caller = std::source_location::current()) {
  const auto environment = [&](int rank) {
    Variables variables = job.variables ? job.variables(rank) : Variables();
    variables.merge(gpu_environment(rig, rank, job.ranks, job.backend));
    return variables;
  };
  stage::run_staged(job.ranks, body, {.timeout = 2min, .environment = environment, .may_die = job.may_die},
                    caller);
}

class OnGpus : public ::testing::TestWithParam<Rig> {
 protected:
  void SetUp() override {
    const std::string obstacle = obstacle_on(GetParam(), true);
    if (!obstacle.empty()) GTEST_SKIP() << obstacle;
  }
  static void run(const Job& job, const std::function<void(GpuRank&)>& body,
                  std::source_location caller = std::source_location::current()) {
    const auto as_rank = [&] {
      GpuRank self;
      body(self);
    };
    run_job_on(GetParam(), job, as_rank, caller);
  }
};

/// Only on the stand-in.
inline long calls_to(const char* function) {
  detail::SharedLibrary library = detail::load_cuda().runtime;
  return reinterpret_cast<decltype(&stand_in_calls_to)>(library.symbol("stand_in_calls_to"))(function);
}

}  // namespace collectives::test

#define ON_BOTH_RIGS(suite)                                                     \
  using suite = OnGpus; /* NOLINT(bugprone-macro-parentheses): a type's name */ \
  INSTANTIATE_TEST_SUITE_P(StandIn, suite, ::testing::Values(Rig::stand_in));   \
  INSTANTIATE_TEST_SUITE_P(Gpu, suite, ::testing::Values(Rig::hardware))
