// Ranks that disagree about a call on CUDA buffers all hear of it, and no data moves.
#include <thread>

#include "gpu/fixture.h"

namespace collectives::test {
namespace {

ON_BOTH_RIGS(GpuAgreement);

/// NCCL would run a call in which these meet float32s, since both have the same number of bytes.
Buffer as_integers(Buffer floats) {
  return {floats.data(), floats.count(), DataType::int32, floats.device()};
}

void expect_violation(const std::function<void()>& calls, const std::vector<int>& culprits,
                      const std::vector<std::string>& parts,
                      std::source_location caller = std::source_location::current()) {
  expect_error(error_of(calls), ErrorCode::contract_violation, culprits, parts, caller);
}

TEST_P(GpuAgreement, AMismatchedCollectiveThrowsAndIsNeverLaunched) {
  // Programs still set this variable, which is no longer read.
  for (const char* check : {"", "strict", "anything"}) {
    run({.variables = [=](int) { return Variables{{"COLLECTIVES_CHECK", check}}; }}, [](GpuRank& self) {
      self.expect_sum(self.world);
      const Floats data(8, static_cast<float>(self.rank));
      const Buffer mine = self.rank == 0 ? as_integers(data) : data;
      expect_violation([&] { self.world.broadcast(mine, 0, self.on); }, {}, {"int32", "float32"});
      cuda().synchronize(self.on.stream);
      EXPECT_TRUE(data.all_are(static_cast<float>(self.rank)));
    });
  }
}

TEST_P(GpuAgreement, AMismatchedTransferMovesNothingWhicheverEndComesFirst) {
  run({}, [](GpuRank& self) {
    constexpr int together = 2;
    for (const int first : {0, 1, together, together, together}) {
      GroupCoordinator group = *self.world.split_group({{0, 1}});
      const Floats connecting(8, 0);
      self.rank == 0 ? group.send(connecting, 1, 0, self.on) : group.recv(connecting, 0, 0, self.on);
      group.synchronize();
      const Floats data(8, static_cast<float>(self.rank));
      self.world.barrier();
      if (first == 1 - self.rank) self.world.barrier();
      expect_violation(
          [&] {
            Work work = self.rank == 0 ? group.isend(as_integers(data), 1, 0, self.on)
                                       : group.irecv(data, 0, 0, self.on);
            if (first == self.rank) self.world.barrier();
            work.wait();
          },
          {}, {"send(int32 x 8", "recv(float32 x 8"});
      cuda().synchronize(self.on.stream);
      EXPECT_TRUE(data.all_are(static_cast<float>(self.rank)));
    }
  });
}

TEST_P(GpuAgreement, ACallThatOnlySomeRanksCaptureIsRefused) {
  run({.ranks = 3}, [](GpuRank& self) {
    self.expect_sum(self.world);
    const Floats data(8, 1);
    const auto call = [&] { self.world.all_reduce(data, sum, self.on); };
    expect_violation([&] { self.rank == 1 ? void(Graph(self.on.stream, call)) : call(); }, {1}, {"captur"});
  });
}

TEST_P(GpuAgreement, ATransferThatOnlyOneEndCapturesIsRefused) {
  run({}, [](GpuRank& self) {
    const Floats data(8, 1);
    const auto call = [&] {
      self.rank == 0 ? self.world.send(data, 1, 0, self.on) : self.world.recv(data, 0, 0, self.on);
    };
    call();
    self.world.synchronize();
    expect_violation(
        [&] {
          self.rank == 0 ? void(Graph(self.on.stream, call)) : call();
          self.world.synchronize();
        },
        {}, {"captures send", "runs recv"});
  });
}

TEST_P(GpuAgreement, MessagesOfOneShapeMayCrossBetweenTheGroups) {
  run({.backend = "shm"}, [](GpuRank& self) {
    const Floats on_gpu(8, static_cast<float>(self.rank));
    std::vector<float> on_cpu(8, static_cast<float>(self.rank));
    if (self.rank == 0) {
      self.world.send(on_cpu, 1);
      std::this_thread::sleep_for(400ms);
      self.world.send(on_gpu, 1, 0, self.on);
    } else {
      self.world.recv(on_gpu, 0, 0, self.on);
      self.world.recv(on_cpu, 0);
    }
    EXPECT_TRUE(on_gpu.all_are(0) && on_cpu == std::vector<float>(8, 0));
  });
}

TEST_P(GpuAgreement, RanksThatDisagreeOnWhereACollectivesBuffersLive) {
  for (const char* backend : {"nccl", "shm"}) {
    run({.ranks = 3, .backend = backend}, [](GpuRank& self) {
      const Floats on_gpu(8, 1);
      std::vector<float> on_cpu(8, 1);
      for (const bool odd_one_on_gpu : {false, true}) {
        GroupCoordinator group = *self.world.split_group({{0, 1, 2}}, {.timeout = 20s});
        self.expect_sum(group);
        const Buffer mine = (self.rank == 2) == odd_one_on_gpu ? on_gpu : Buffer(on_cpu);
        expect_violation(
            [&] {
              group.all_reduce(mine, sum, self.on);
              group.synchronize();
            },
            {2}, {"where their buffers live", "CUDA", "CPU"});
      }
    });
  }
}

TEST_P(GpuAgreement, ASendAndItsReceiveThatDisagreeOnWhereTheirBuffersLive) {
  for (const char* backend : {"nccl", "shm"}) {
    run({.backend = backend}, [](GpuRank& self) {
      for (int style = 0; style < 8; ++style) {
        const std::size_t count = (style & 1) == 0 ? 8 : 100'000;
        GroupCoordinator group = *self.world.split_group({{0, 1}}, {.timeout = 20s});
        const Floats on_gpu(count, 1);
        std::vector<float> on_cpu(count, 1);
        const Buffer mine = self.rank == (style >> 1 & 1) ? on_gpu : Buffer(on_cpu);
        const auto calls = [&] {
          if (style < 4) {
            self.rank == 0 ? group.send(mine, 1, 0, self.on) : group.recv(mine, 0, 0, self.on);
          } else {
            (self.rank == 0 ? group.isend(mine, 1, 0, self.on) : group.irecv(mine, 0, 0, self.on)).wait();
          }
          group.synchronize();
          group.barrier();
        };
        expect_violation(calls, {}, {"where their buffers live", "send(float32", "recv(float32"});
      }
    });
  }
}

TEST_P(GpuAgreement, SlowRanksThatAgreeOnTheirBuffersAreLeftAlone) {
  run({}, [](GpuRank& self) {
    const Floats on_gpu(8, 1);
    std::vector<float> on_cpu(8, 1);
    int late = 0;
    for (const Buffer data : {Buffer(on_gpu), Buffer(on_cpu), Buffer(on_gpu)}) {
      if (self.rank == ++late % 2) std::this_thread::sleep_for(300ms);
      self.world.all_reduce(data, sum, self.on);
      if (self.rank == late % 2) std::this_thread::sleep_for(300ms);
      self.rank == 0 ? self.world.send(data, 1, 0, self.on) : self.world.recv(data, 0, 0, self.on);
    }
    self.world.synchronize();
    EXPECT_TRUE(on_gpu.all_are(4) && on_cpu == std::vector<float>(8, 2));
  });
}

TEST_P(GpuAgreement, ThreadsWithAGroupEachLaunchInOneOrderOnAllRanks) {
  run({.ranks = 3}, [](GpuRank& self) {
    const auto reduce_on = [&](GroupCoordinator group) {
      cuda().set_device(group.device().index());
      const detail::OwnedStream stream = cuda().make_stream();
      const Floats data(8, static_cast<float>(self.rank));
      for (int call = 0; call < 100; ++call) group.all_reduce(data, ReduceOp::max, {.stream = stream.get()});
      group.synchronize();
      EXPECT_TRUE(data.all_are(2));
    };
    auto other = std::async(std::launch::async, reduce_on, *self.world.split_group({{2, 1, 0}}));
    reduce_on(self.world);
    other.get();
  });
}

}  // namespace
}  // namespace collectives::test
