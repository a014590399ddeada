// What goes wrong on a GPU ends in an error that names the rank at fault.
#include <thread>

#include "backends/staging/staging_backend.h"
#include "gpu/fixture.h"
#include "support/newcomers.h"

namespace collectives::test {
namespace {

using Counts = std::vector<std::size_t>;

constexpr ErrorCode violation = ErrorCode::contract_violation;

ON_BOTH_RIGS(GpuFaults);

/// The error of `calls`, or of the wait for them.
Error error_in(Communicator& group, const std::function<void()>& calls) {
  return error_of([&] {
    calls();
    group.synchronize();
  });
}

/// Rank 2 is the odd one out, in a fresh group for each way to differ.
void check_mismatches(GpuRank& self, std::size_t count) {
  const Floats in(3 * count + 3, 1);
  const Floats out(3 * count + 3, 0);
  const bool odd = self.rank == 2;
  const auto check = [&](const std::vector<std::string>& parts,
                         const std::function<void(Communicator&)>& calls) {
    GroupCoordinator group = *self.world.split_group({{0, 1, 2}});
    const Error error = error_in(group, [&] { calls(group); });
    expect_error(error, violation, {2}, parts);
    EXPECT_STREQ(error_of([&] { group.all_reduce(in, sum, self.on); }).what(), error.what());
    self.world.barrier();
  };
  const std::string number = std::to_string(count);
  check({"x " + number, "x 7"},
        [&](auto& group) { group.all_reduce(in.first(odd ? 7 : count), sum, self.on); });
  check({"x " + number, "x 0"},
        [&](auto& group) { group.all_reduce(in.first(odd ? 0 : count), sum, self.on); });
  check({"sum", "max"}, [&](auto& group) { group.all_reduce(in, odd ? ReduceOp::max : sum, self.on); });
  check({"root 0", "root 2"}, [&](auto& group) { group.broadcast(out, odd ? 2 : 0, self.on); });
  check({"counts " + number + ", 1, 2", "counts 1, " + number + ", 2"}, [&](auto& group) {
    const Counts counts = odd ? Counts{1, count, 2} : Counts{count, 1, 2};
    group.all_gather_v(in.first(counts[self.rank]), out.first(count + 3), counts, self.on);
  });
  check({"rank 2 sends 2 elements to rank 1, which expects 1"}, [&](auto& group) {
    group.all_to_all_v(in.first(odd ? 5 : 3), odd ? Counts{2, 2, 1} : Counts{1, 1, 1}, out.first(3),
                       Counts{1, 1, 1}, self.on);
  });
  check({"sequence number"}, [&](auto& group) {
    if (odd)
      expect_error(error_of([&] { group.broadcast(out, 9, self.on); }), ErrorCode::invalid_argument, {});
    group.all_reduce(in, sum, self.on);
  });
}

TEST_P(GpuFaults, MismatchedCollectivesOnNccl) {
  run({.ranks = 3}, [](GpuRank& self) { check_mismatches(self, 100); });
}

TEST_P(GpuFaults, MismatchedCollectivesInPieces) {
  run({.ranks = 3, .backend = "shm"},
      [](GpuRank& self) { check_mismatches(self, detail::staging_piece_bytes / 4 + 5); });
}

TEST_P(GpuFaults, ASendAndItsReceiveDiffer) {
  for (const char* backend : {"nccl", "shm"}) {
    run({.backend = backend}, [](GpuRank& self) {
      const Floats data(16, 1);
      const Error error = error_in(self.world, [&] {
        self.rank == 0 ? self.world.send(data.first(8), 1, 0, self.on) : self.world.recv(data, 0, 0, self.on);
        self.world.device_group().barrier(self.on);
      });
      expect_error(error, violation, {}, {"send(float32 x 8", "recv(float32 x 16"});
    });
  }
}

TEST_P(GpuFaults, AKilledRankIsNamedAndTheSurvivorsShrink) {
  run({.ranks = 3, .may_die = {1}}, [](GpuRank& self) {
    GroupCoordinator without = *self.world.split_group({{0, 2}, {1}});
    self.expect_sum(self.world);
    const Floats data(8, 1);
    if (self.rank == 1) {
      stage::await(0, 2);
      stage::die();
    }
    const Floats connecting(8, 1);
    self.world.exchange({Transfer::send(data, 2 - self.rank), Transfer::recv(connecting, 2 - self.rank)},
                        self.on);
    Work work = self.world.irecv(data, 2 - self.rank, 0, self.on);
    stage::arrive(0);
    expect_error(error_of([&] { self.world.all_reduce(data, sum, self.within(no_timeout)); }),
                 ErrorCode::peer_lost, {1});
    expect_error(error_of([&] { work.wait(); }), ErrorCode::peer_lost, {1});
    expect_within(1s);
    cuda().synchronize(self.on.stream);
    self.expect_sum(without);

    GroupCoordinator rest = self.world.shrink();
    EXPECT_EQ(rest.device_group().backend_name(), "nccl");
    EXPECT_EQ(rest.shrink_report().completed_device_calls, (std::vector<std::uint64_t>{1, 1}));
    self.expect_sum(rest);
  });
}

TEST_P(GpuFaults, RepairAndGrowMakeFreshCommunicators) {
  const auto variables = with_newcomers_after(2).environment;
  run_job_on(GetParam(), {.ranks = 4, .may_die = {1}, .variables = variables}, [] {
    if (testing::rank() == 3) stage::await(1);
    GpuRank self;
    if (!self.world.is_newcomer()) {
      self.expect_sum(self.world);
      stage::meet(0, 2);
      if (self.rank == 1) stage::die();
      expect_error(error_of([&] { self.expect_sum(self.world); }), ErrorCode::peer_lost, {1});
      self.world = self.world.repair();
      stage::arrive(1);
    }
    if (self.world.size() == 2) self.expect_sum(self.world);
    self.world = grown_to(3, self.world);
    EXPECT_EQ(self.world.ranks(), (std::vector{0, 2, 3}));
    EXPECT_EQ(self.world.device_group().backend_name(), "nccl");
    self.expect_sum(self.world);
  });
}

TEST_P(GpuFaults, AFirstCallOnCpuBuffersWaitsOnlyUntilItsDeadline) {
  run({}, [](GpuRank& self) {
    if (self.rank == 1) return stage::await(0);
    std::vector<float> data(8, 1);
    expect_error(error_of([&] { self.world.device_group().all_reduce(data, sum, self.within(100ms)); }),
                 ErrorCode::timeout, {1}, {"has not made the call"});
    EXPECT_EQ(data, std::vector<float>(8, 1));
    stage::arrive(0);
  });
}

TEST_P(GpuFaults, AStoppedRankIsNamedWithoutAnyoneWaiting) {
  run({.ranks = 3, .may_die = {2}}, [](GpuRank& self) {
    self.expect_sum(self.world);
    const Floats data(8, 1);
    std::optional<Gate> gate(std::in_place, self.on.stream);
    stage::meet(0, 3);
    self.world.all_reduce(data, sum, self.within(1s));
    if (self.rank == 2) stage::stop();
    stage::await_stopped(2);
    gate.reset();
    cuda().synchronize(self.on.stream);  // only the watchdog's abort ends this
    expect_error(error_of([&] { self.world.synchronize(); }), ErrorCode::timeout, {2},
                 {"call #2 all_reduce", "does not answer"});
  });
}

TEST_P(GpuFaults, ARankWhoseStreamIsStuckIsTheOneNamed) {
  for (const char* backend : {"nccl", "shm"}) {
    run({.ranks = 3, .backend = backend}, [](GpuRank& self) {
      self.expect_sum(self.world);
      const Floats data(8, 1);
      std::optional<Gate> gate;
      if (self.rank == 1) gate.emplace(self.on.stream);
      stage::meet(0, 3);
      const Error error = error_in(
          self.world, [&] { self.world.all_reduce(data, sum, self.within(self.rank == 0 ? 1s : 60s)); });
      expect_error(error, ErrorCode::timeout, {1});
    });
  }
}

TEST_P(GpuFaults, AWaitForOnesOwnStreamHasADeadline) {
  run({.ranks = 1}, [](GpuRank& self) {
    const Gate gate(self.on.stream);
    expect_error(error_of([&] { self.world.synchronize(self.on.stream, self.within(10ms)); }),
                 ErrorCode::timeout, {0}, {"its CUDA stream"});
  });
}

TEST_P(GpuFaults, AbortReleasesEveryRankAndEveryCommunicator) {
  run({.ranks = 3}, [](GpuRank& self) {
    GroupCoordinator other = *self.world.split_group({{0, 1, 2}});
    self.expect_sum(self.world);
    self.expect_sum(other);
    const Floats data(8, 1);
    std::optional<Gate> gate;
    if (self.rank == 2) gate.emplace(self.on.stream);
    self.world.all_reduce(data, sum, self.on);
    other.all_reduce(data, sum, self.on);
    stage::meet(0, 3);
    if (self.rank == 2) {
      stage::mark_fault();
      other.abort();
      self.world.abort();
    }
    expect_error(error_of([&] { other.device_group().synchronize(); }), ErrorCode::aborted, {2});
    expect_error(error_of([&] { self.world.device_group().synchronize(); }), ErrorCode::aborted, {2});
    expect_within(1s);
    // With the gate open, the first call could finish on a rank that has yet to hear of the abort.
    stage::meet(1, 3);
    gate.reset();
    cuda().synchronize(self.on.stream);
  });
}

TEST_P(GpuFaults, AMismatchIsFoundWhenItIsCaptured) {
  run({.ranks = 3}, [](GpuRank& self) {
    const Floats data(8, 1);
    const auto call = [&] { self.world.all_reduce(data.first(self.rank == 0 ? 4 : 8), sum, self.on); };
    expect_error(error_of([&] { const Graph graph(self.on.stream, call); }), violation, {0}, {"x 4", "x 8"});
  });
}

TEST_P(GpuFaults, ReplaysHaveADeadlineAndNoticeADeath) {
  for (const bool dies : {false, true}) {
    run({.may_die = {1}}, [&](GpuRank& self) {
      self.expect_sum(self.world);
      const Floats data(8, 1);
      const Graph graph(self.on.stream, [&] { self.world.all_reduce(data, sum, self.on); });
      stage::meet(0, 2);
      if (self.rank == 1) return dies ? stage::die() : stage::await(1);
      graph.replay();
      const Error error =
          error_of([&] { self.world.synchronize(self.on.stream, self.within(dies ? no_timeout : 200ms)); });
      expect_error(error, dies ? ErrorCode::peer_lost : ErrorCode::timeout, {1});
      cuda().synchronize(self.on.stream);
      stage::arrive(1);
    });
  }
}

TEST(StandInFaults, AnAsynchronousErrorFailsEveryRank) {
  run_job_on(Rig::stand_in, {}, [] {
    GpuRank self;
    self.expect_sum(self.world);
    stage::meet(0, 2);
    detail::SharedLibrary library = detail::load_cuda().runtime;
    if (self.rank == 1) reinterpret_cast<void (*)()>(library.symbol("stand_in_break_communicator"))();
    const Floats data(8, 1);
    const Error error = error_in(self.world, [&] { self.world.all_reduce(data, sum, self.on); });
    expect_error(error, ErrorCode::system, {1}, {"NCCL", "unhandled system error"});
    cuda().synchronize(self.on.stream);
  });
}

TEST(StandInFaults, ARankThatLeavesAfterItsLastCallIsNoFault) {
  run_job_on(Rig::stand_in, {.ranks = 3}, [] {
    std::optional<GpuRank> self(std::in_place);
    const Floats data(8, static_cast<float>(self->rank));
    const Floats other(8, 0);
    // Once the connections are made, rank 0's message does not wait for rank 1's.
    const auto receive_both = [&] {
      self->world.exchange({Transfer::recv(data, 0), Transfer::recv(other, 1)}, self->on);
    };
    self->rank == 2 ? receive_both() : self->world.send(other, 2, 0, self->on);
    if (self->rank == 0) {
      self->world.send(data, 2, 0, self->on);
      self.reset();
      return stage::arrive(0);
    }
    if (self->rank == 1) {
      stage::await(0);
      std::this_thread::sleep_for(300ms);  // longer than a departed rank's data is waited for
      self->world.send(data, 2, 0, self->on);
      return self->world.synchronize();
    }
    receive_both();
    self->world.synchronize();
    EXPECT_TRUE(data.all_are(0) && other.all_are(1));
  });
}

}  // namespace
}  // namespace collectives::test
