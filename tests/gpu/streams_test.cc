// Calls that run on a stream after they have returned: what waits for them, and who hears of their failure.
#include <gmock/gmock.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "gpu/fixture.h"
#include "support/captured_log.h"

namespace collectives::test {
namespace {

ON_BOTH_RIGS(GpuStreams);

TEST_P(GpuStreams, TheWorkOfAsyncEndsWhenItsCallsHaveFinishedOnTheGpu) {
  run({}, [](GpuRank& self) {
    GroupCoordinator other = *self.world.split_group({{0, 1}});
    const detail::OwnedStream reader = cuda().make_stream();
    const detail::Event after = cuda().make_event(false);
    for (GroupCoordinator* used : {&self.world, &other}) {
      self.expect_sum(*used);
      const Floats data(8, 1);
      std::atomic<bool> called_back = false;
      std::optional<Gate> gate(std::in_place, self.on.stream);
      Work work = self.world.async([&] { used->all_reduce(data, sum, self.on); });
      work.on_completion([&](const std::exception_ptr&) { called_back = true; });
      work.wait(reader.get());
      cuda().record(after, reader.get());
      self.world.barrier();  // the queue has moved on
      EXPECT_FALSE(work.wait_for(20ms));
      EXPECT_FALSE(called_back || cuda().has_happened(after));
      gate.reset();
      self.rank == 0 ? work.wait() : cuda().synchronize(reader.get());
      EXPECT_TRUE(data.all_are(2));
    }
  });
}

TEST_P(GpuStreams, ANonblockingCallIsOnItsStreamWhenItReturnsAndNeedsNoWorker) {
  run({}, [](GpuRank& self) {
    self.expect_sum(self.world);
    const Floats data(8, 1);
    const Floats copy(8, 0);
    std::optional<Gate> gate(std::in_place, self.on.stream);
    Work work = self.world.nonblocking().all_reduce(Buffer(data), sum, self.on);
    cuda().copy(Buffer(copy).data(), Buffer(data).data(), 8 * sizeof(float), self.on.stream);
    for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string name;
      std::ifstream(thread.path() / "comm") >> name;
      EXPECT_NE(name, "coll-async");
    }
    EXPECT_FALSE(work.wait_for(20ms));
    gate.reset();
    work.wait();
    EXPECT_TRUE(data.all_are(2));
    self.world.synchronize(self.on.stream);
    EXPECT_TRUE(copy.all_are(2));

    // Inside a task, both its own Work and the task's follow the call.
    self.world.async([&] { work = self.world.nonblocking().all_reduce(Buffer(data), sum, self.on); }).wait();
    work.wait();
    EXPECT_TRUE(data.all_are(4));
    const Graph graph(self.on.stream, [&] {
      self.world.nonblocking().all_reduce(Buffer(data), sum, self.on).wait(self.on.stream);
    });
    graph.replay();
    self.world.synchronize(self.on.stream);
    EXPECT_TRUE(data.all_are(8));
  });
}

TEST_P(GpuStreams, TheWorkOfAsyncGetsAFailureOnTheGpu) {
  run({}, [](GpuRank& self) {
    self.expect_sum(self.world);
    const Floats data(8, 1);
    const Gate gate(self.on.stream);
    Work work = self.world.async([&] { self.world.all_reduce(data, sum, self.on); });
    self.world.cpu_group().barrier();
    stage::meet(0, 2);
    if (self.rank == 1) self.world.device_group().abort();
    expect_error(error_of([&] { work.wait(); }), ErrorCode::aborted, {1});
    self.world.barrier();  // the error is not thrown twice
  });
}

TEST_P(GpuStreams, ACallOnThePerThreadStreamIsOrderedOnIt) {
  for (const char* backend : {"nccl", "shm"}) {
    run({.backend = backend}, [](GpuRank& self) {
      self.expect_sum(self.world);
      const CallOptions on{.stream = cudaStreamPerThread};
      const Floats input(8, 3);
      const Floats data(8, 0);
      const Floats output(8, 0);
      const auto copy = [&](Buffer to, Buffer from) { cuda().copy(to.data(), from.data(), 32, on.stream); };
      std::optional<Gate> gate(std::in_place, on.stream);
      const std::jthread opener([&] {
        std::this_thread::sleep_for(50ms);
        gate.reset();
      });
      copy(data, input);
      self.world.all_reduce(data, sum, on);
      self.world.exchange({Transfer::send(data, 1 - self.rank), Transfer::recv(input, 1 - self.rank)}, on);
      copy(output, input);
      cuda().synchronize(on.stream);
      EXPECT_TRUE(output.all_are(6));
    });
  }
}

TEST_P(GpuStreams, ABarrierWaitsForEveryRanksStream) {
  for (const char* backend : {"nccl", "shm"}) {
    run({.backend = backend}, [](GpuRank& self) {
      for (Communicator group : std::initializer_list<Communicator>{self.world, self.world.device_group(),
                                                                    self.world.cpu_group()}) {
        if (self.rank == 0) {
          stage::post("held");
          self.world.barrier();
          group.barrier(self.on);
          EXPECT_EQ(stage::posted(), "released");
          continue;
        }
        self.world.barrier();
        std::optional<Gate> gate(std::in_place, self.on.stream);
        const std::jthread opener([&] {
          std::this_thread::sleep_for(100ms);
          stage::post("released");
          gate.reset();
        });
        group.barrier(self.on);
      }
    });
  }
}

TEST_P(GpuStreams, AGroupCanBeSplitWhileAGraphReplaysItsCalls) {
  run({}, [](GpuRank& self) {
    self.expect_sum(self.world);
    const Floats data(8, 1);
    const Graph graph(self.on.stream, [&] {
      self.world.barrier(self.on);
      self.world.all_reduce(data, sum, self.on);
    });
    if (self.rank == 0) graph.replay();
    std::this_thread::sleep_for(20ms);
    GroupCoordinator child = *self.world.split_group({{1, 0}});
    if (self.rank == 1) graph.replay();
    self.world.synchronize(self.on.stream);
    EXPECT_TRUE(data.all_are(2));
    EXPECT_EQ(child.device_group().backend_name(), "nccl");
    self.expect_sum(child);
  });
}

TEST_P(GpuStreams, ACoordinatorsRecentCallsHaveBothGroupsInOrder) {
  run({}, [](GpuRank& self) {
    const Floats on_gpu(8, 1);
    std::vector<float> on_cpu(2);
    for (int round = 0; round < 40; ++round) {
      self.world.all_reduce(on_gpu, ReduceOp::max, self.on);
      self.world.broadcast(on_gpu, 1, self.on);
      self.world.all_reduce(on_cpu);
    }
    self.world.synchronize();
    const std::vector<CallRecord> calls = self.world.recent_calls();
    ASSERT_EQ(calls.size(), 64U);
    for (std::size_t index = 0; index < 63; index += 3) {
      EXPECT_EQ(calls[index].call, "all_reduce(float32 x 8, max)");
      EXPECT_EQ(calls[index + 1].call, "broadcast(float32 x 8, root 1)");
      EXPECT_EQ(calls[index + 2].call, "all_reduce(float32 x 2, sum)");
    }
    EXPECT_EQ(calls[61].sequence, 80U);
    EXPECT_EQ(calls[62].sequence, 40U);
    EXPECT_EQ(calls[63].call, "synchronize()");
  });
}

TEST_P(GpuStreams, AFailureThatReleasesTheStreamIsLoggedAndThrownByTheNextCall) {
  for (const bool next_is_on_cpu : {false, true}) {
    run({}, [&](GpuRank& self) {
      self.expect_sum(self.world);
      const Floats data(8, 1);
      const CapturedLog log;
      std::optional<Gate> gate;
      if (self.rank == 1) gate.emplace(self.on.stream);
      self.world.all_reduce(data, sum, self.on);
      stage::meet(0, 2);
      if (self.rank == 1) {
        self.world.device_group().abort();
        return stage::await(1);
      }
      cuda().synchronize(self.on.stream);
      EXPECT_THAT(log.text(), ::testing::ContainsRegex("error.*call #2 all_reduce.*called abort"));
      std::vector<float> on_cpu(8);
      const Buffer next = next_is_on_cpu ? Buffer(on_cpu) : data;
      expect_error(error_of([&] { self.world.all_reduce(next, sum, self.within(5s)); }), ErrorCode::aborted,
                   {1});
      stage::arrive(1);
    });
  }
}

enum class Exit { dropping_the_group, exit, underscore_exit };

/// Rank 0 sends, waits for its stream alone, and ends. A `buffered` send ends long before it is received.
void check_last_send(Exit how, bool buffered) {
  const auto variables = [=](int) {
    return buffered ? Variables{{"STAND_IN_BUFFERS_SENDS", "1"}} : Variables();
  };
  run_job_on(Rig::stand_in, {.may_die = {0}, .variables = variables}, [=] {
    GpuRank self;
    Floats data(8, 0);
    const auto move = [&] {
      self.rank == 0 ? self.world.send(data, 1, 0, self.on) : self.world.recv(data, 0, 0, self.on);
    };
    move();
    self.world.synchronize();
    data.fill(self.rank == 0 ? 7 : 0);
    if (self.rank == 0) {
      if (!buffered) stage::await(1);
      move();
      cuda().synchronize(self.on.stream);
      stage::arrive(0);
      if (how == Exit::exit) std::exit(0);
      if (how == Exit::underscore_exit) ::_exit(0);
      return;
    }
    std::optional<Gate> gate;
    if (buffered) {
      stage::await(0);
      gate.emplace(self.on.stream);
    }
    move();
    stage::arrive(1);
    // Longer than a rank waits for NCCL to shut down.
    if (buffered) std::this_thread::sleep_for(how == Exit::exit ? 600ms : 2500ms);
    gate.reset();
    self.world.device_group().synchronize();
    EXPECT_TRUE(data.all_are(7));
  });
}

TEST(StandInExit, ARankWhoseStreamHasDrainedLosesNoSend) {
  check_last_send(Exit::underscore_exit, false);
  check_last_send(Exit::exit, true);
  check_last_send(Exit::dropping_the_group, true);
}

TEST(StandInContexts, AThreadThatChoseNoDeviceMakesNoContextOnTheFirst) {
  for (const char* backend : {"nccl", "shm"}) {
    run_job_on(Rig::stand_in, {.backend = backend}, [] {
      cuda().set_device(testing::rank());
      const Floats data(8, 1);
      const auto calls = [&] {
        GroupCoordinator world = init();
        const int peer = 1 - world.rank();
        world.all_reduce(data);
        world.async([&] { world.all_reduce(data); }).wait();
        (world.rank() == 0 ? world.isend(data, peer) : world.irecv(data, peer)).wait();
        TensorDict tensors;
        tensors.set("data", {data, {8}});
        tensors = world.split_group({{0, 1}})->broadcast_tensors(tensors, 0);
        std::vector<float> on_cpu(8);
        world.device_group().all_reduce(on_cpu);
        world.barrier({.stream = cudaStreamLegacy});
        world.synchronize(Stream());
      };
      std::async(std::launch::async, calls).get();
      EXPECT_TRUE(data.all_are(4));
    });
  }
}

}  // namespace
}  // namespace collectives::test
