// Ranks that die, leave, stop or never make the call, and who is blamed for it.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <optional>
#include <thread>

#include "faults/stage.h"

namespace collectives::test {
namespace {

using Floats = std::vector<float>;
using std::this_thread::sleep_for;

ON_EACH_BACKEND(LostRank);
ON_EACH_BACKEND(Deadline);
ON_EACH_BACKEND(Chain);
ON_EACH_BACKEND(NoFault);

constexpr CallOptions one_second{.timeout = 1s};

void expect_lost(int culprit, const std::function<void()>& call,
                 std::source_location caller = std::source_location::current()) {
  const Error error = error_of(call);
  expect_within(1s, caller);
  expect_error(error, ErrorCode::peer_lost, {culprit}, {"world rank " + std::to_string(culprit) + " (pid "},
               caller);
}

/// Moves large messages until a call fails. Every call that returns must be right.
void keep_busy(Communicator& group, bool collective, Floats& out, const CallOptions& options = {}) {
  const Floats in(out.size(), 1);
  const int size = group.size();
  while (true) {
    std::ranges::fill(out, 0);
    if (collective) {
      group.all_reduce(in, out, ReduceOp::sum, options);
    } else {
      group.exchange({Transfer::send(in, (group.rank() + 1) % size),
                      Transfer::recv(out, (group.rank() + size - 1) % size)},
                     options);
    }
    ASSERT_EQ(std::ranges::count(out, collective ? static_cast<float>(size) : 1), std::ssize(out));
  }
}

// On a large host most ranks hear of a given one only through others.
TEST(LargeHost, NamesTheRankThatIsMissingAndNotThoseThatWaitForIt) {
  constexpr int ranks = 19;
  constexpr int culprit = 5;
  for (const ErrorCode code : {ErrorCode::peer_lost, ErrorCode::timeout}) {
    const auto body = [code] {
      GroupCoordinator world = init({.device = Device::cpu()});
      Floats data(few);
      world.barrier();
      stage::meet(0, ranks);
      if (world.rank() == culprit && code == ErrorCode::peer_lost) stage::die();
      if (world.rank() == culprit) return stage::await(1, ranks - 1);
      const CallOptions options = code == ErrorCode::timeout ? one_second : CallOptions{};
      expect_error(error_of([&] { world.all_reduce(data, ReduceOp::sum, options); }), code, {culprit});
      stage::arrive(1);
    };
    stage::run_staged(ranks, body, {.may_die = {culprit}});
  }
}

TEST_P(LostRank, IsNamedInEveryKindOfWaitWithNoTimeout) {
  run(5,
      [](GroupCoordinator& world, int rank) {
        constexpr CallOptions for_ever{.timeout = no_timeout};
        Floats data(many);
        world.barrier();
        stage::meet(0, 5);
        if (rank == 0) {
          sleep_for(100ms);
          stage::die();
        }
        expect_lost(0, [&] {
          if (rank == 1) world.all_reduce(data, ReduceOp::sum, for_ever);
          if (rank == 2) world.recv(data, 0, 0, for_ever);
          if (rank == 3) world.isend(data, 0, 0, for_ever).wait();
          if (rank == 4) world.recv(data, 3, 0, for_ever);
        });
      },
      {0});
}

TEST_P(LostRank, IsNamedWhileTheRankThatIsAwaitedIsBusy) {
  for (const int busy : {0, 1}) {
    run(3,
        [=](GroupCoordinator& world, int rank) {
          if (rank == 2) stage::die();
          if (rank == busy) return stage::await(0);
          expect_lost(2, [&] { world.barrier(); });
          stage::arrive(0);
        },
        {2});
  }
}

TEST_P(LostRank, EndsAReceiveThatNobodyWaitsFor) {
  run(3,
      [](GroupCoordinator& world, int rank) {
        if (rank == 2) {
          stage::await(0, 2);
          stage::die();
        }
        Floats data(few);
        Work work = world.irecv(data, 2);
        work.on_completion([&](const auto&) { stage::arrive(1 + rank); });
        stage::arrive(0);
        stage::await(1 + rank);
        expect_lost(2, [&] { work.wait(); });
      },
      {2});
}

TEST_P(LostRank, IsNamedWhenKilledInTheMiddleOfATransfer) {
  for (int trial = 0; trial < 6; ++trial) {
    const int victim = trial % 4;
    run(4,
        [=](GroupCoordinator& world, int rank) {
          Floats out(trial < 4 ? many : few);
          if (rank == victim) stage::raise_after(20ms + trial * 7ms, SIGKILL);
          expect_lost(victim, [&] { keep_busy(world, trial % 2 == 0, out); });
        },
        {victim});
  }
}

TEST_P(LostRank, IsNamedWhenItExitsBeforeASubgroupsFirstCall) {
  for (const bool orderly : {true, false}) {
    run(4,
        [=](GroupCoordinator& world, int rank) {
          auto group = world.split_group({{3, 1, 0}});
          stage::meet(0, 4);
          if (rank == 3) stage::mark_fault();
          if (rank == 3 && !orderly) ::_exit(0);
          if (rank < 2) expect_lost(3, [&] { group->barrier(); });
        },
        {3});
  }
}

TEST_P(LostRank, IsNamedWhileItsForkedChildLives) {
  for (const bool raw : {false, true}) {
    // Without fork()'s handlers the child keeps every socket open, and only a neighbour can see the death.
    if (raw && !GetParam().starts_with("shm")) continue;
    run(4,
        [=](GroupCoordinator& world, int rank) {
          if (rank == 3) {
            if ((raw ? ::syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) : ::fork()) == 0) {
              while (true) ::pause();
            }
            stage::raise_after(30ms, SIGKILL);
          }
          // The neighbour makes no call.
          if (rank == 2) return stage::await(0, 2);
          expect_lost(3, [&] { world.barrier(); });
          stage::arrive(0);
        },
        {3});
  }
}

TEST_P(LostRank, SparesAGroupWithoutIt) {
  run(4,
      [](GroupCoordinator& world, int rank) {
        auto others = world.split_group({{1, 2, 3}});
        stage::meet(0, 4);
        if (rank == 0) stage::die();
        expect_lost(0, [&] { world.barrier(); });
        if (rank == 1) sleep_for(600ms);
        expect_working(*others);
        auto pair = others->split_group({{0, 2}});
        if (pair) expect_working(*pair);
        stage::meet(1, 3);

        // Having worked on, a rank answers for its own end.
        if (rank == 2) stage::die();
        expect_lost(2, [&] { others->barrier(); });
      },
      {0, 2});
}

/// The error comes at the deadline: not before it, and at most a second after.
Error error_at_deadline(const std::function<void()>& call, int cue, int waiting) {
  stage::mark_fault();
  stage::meet(cue, waiting);
  Error error = error_of(call);
  EXPECT_GE(stage::since_fault().count(), 1000);
  expect_within(2s);
  return error;
}

TEST_P(Deadline, NamesAStoppedAndABusyRankWithTheirLastCalls) {
  run(5,
      [](GroupCoordinator& world, int rank) {
        auto side = world.split_group({{1, 4}}, {.name = "side"});
        Floats data(7);
        if (side) side->broadcast(data, 0);
        if (rank == 1) return stage::await(1, 3);
        if (rank == 4) {
          sleep_for(300ms);  // for its heartbeat, since on all but one layout it is alone on its host
          stage::stop();
        }
        stage::await_stopped(4);
        const std::string last_call = "call was call #1 broadcast(float32 x 7, root 0) in group \"side\"";
        expect_error(
            error_at_deadline([&] { world.barrier(one_second); }, 0, 3), ErrorCode::timeout, {1, 4},
            {"timeout in group \"world\" (world ranks 0-4), call #2 barrier()",
             "waiting for world ranks 1, 4", "is running, but has not made the call; its last " + last_call,
             "does not answer (it is stopped, or its host is cut off); its last known " + last_call});
        stage::arrive(1);
      },
      {4});
}

TEST_P(Deadline, NamesARankStoppedInMidTransferAndLetsGoOfTheBuffers) {
  for (const bool collective : {true, false}) {
    run(4, [=](GroupCoordinator& world, int rank) {
      Floats out(many);
      if (rank == 2) stage::raise_after(40ms, SIGSTOP);
      expect_error(error_of([&] { keep_busy(world, collective, out, one_second); }), ErrorCode::timeout, {2});
      std::ranges::fill(out, -1);
      // What the stopped rank was sending must not land once it runs again.
      stage::arrive(0);
      stage::await(0, 3);
      if (rank == 0) stage::resume(2);
      stage::await(0, 4);
      sleep_for(50ms);
      EXPECT_EQ(std::ranges::count(out, -1.0F), std::ssize(out));
    });
  }
}

TEST_P(Deadline, ShowsADeadlockBetweenTwoGroups) {
  run(3, [](GroupCoordinator& world, int rank) {
    GroupCoordinator data = subgroup(world, {0, 1, 2}, "data");
    GroupCoordinator tensor = subgroup(world, {0, 1, 2}, "tensor");
    Floats values(few);
    if (rank == 2) {
      // It hears of it when the others leave.
      expect_error(error_of([&] { tensor.all_reduce(values); }), ErrorCode::timeout, {2},
                   {"This is a deadlock"});
      return;
    }
    expect_error(
        error_at_deadline([&] { data.barrier(one_second); }, 0, 2), ErrorCode::timeout, {2},
        {"timeout in group \"data\"", "waiting for world rank 2", "This is a deadlock",
         "is waiting for world ranks 0, 1, in call #1 all_reduce(float32 x 2, sum) in group \"tensor\""});
  });
}

TEST_P(Deadline, ShowsACycleOfReceives) {
  run(3, [](GroupCoordinator& world, int rank) {
    Floats data(few);
    Work work = world.irecv(data, world.next_rank(), 5, rank == 0 ? one_second : CallOptions());
    world.barrier();
    expect_error(
        error_of([&] { work.wait(); }), ErrorCode::timeout, {1},
        {"is waiting for world rank 0, in recv(float32 x 2, from rank 0, tag 5)", "This is a deadlock"});
  });
}

/// Each rank waits for the next in a group of the two, and the last does `fault`. Every other rank must
/// blame the last, though the ranks between exit as soon as they have their errors.
void wait_in_chain(GroupCoordinator& world, const std::function<void()>& fault, ErrorCode code, int impatient,
                   bool orderly) {
  const int rank = world.rank();
  const int last = world.size() - 1;
  std::optional<GroupCoordinator> behind;
  std::optional<GroupCoordinator> ahead;
  if (rank > 0) behind = subgroup(world, {rank - 1, rank}, "link " + std::to_string(rank - 1));
  if (rank < last) ahead = subgroup(world, {rank, rank + 1}, "link " + std::to_string(rank));
  stage::meet(0, world.size());
  if (rank == last) return fault();
  Floats data(few);
  const CallOptions options = rank == impatient ? one_second : CallOptions();
  const Error error =
      error_of([&] { rank % 2 == 0 ? ahead->barrier(options) : ahead->recv(data, 1, 0, options); });
  expect_error(error, code, {last}, {"world rank " + std::to_string(last) + " (pid "});
  if (rank > 0 && !orderly) ::_exit(1);
}

TEST_P(Chain, OfExitsBlamesTheRankThatDied) {
  for (const bool orderly : {true, false}) {
    run(4,
        [=](GroupCoordinator& world, int) {
          wait_in_chain(world, stage::die, ErrorCode::peer_lost, -1, orderly);
        },
        {1, 2, 3});
  }
}

TEST_P(Chain, OfWaitsBlamesTheRankAtItsEnd) {
  run(4,
      [](GroupCoordinator& world, int) {
        // Rank 0 times out while all the others still wait.
        wait_in_chain(world, [] { stage::await(1); }, ErrorCode::timeout, 0, true);
      },
      {1, 2, 3});
}

TEST_P(Chain, OfExitsBlamesTheRankThatStopped) {
  run(4, [](GroupCoordinator& world, int) { wait_in_chain(world, stage::stop, ErrorCode::timeout, 2, true); },
      {3});
}

TEST_P(Chain, FindsAStoppedRankThatLeftNoWordOfItsGroup) {
  run(3,
      [](GroupCoordinator& world, int rank) {
        auto near = world.split_group({{0, 1}});
        auto far = world.split_group({{1, 2}});
        if (rank == 2) stage::stop();
        if (rank == 1) far->barrier();
        expect_error(error_of([&] { near->barrier(one_second); }), ErrorCode::timeout, {2},
                     {"is waiting for world rank 2, in call #1 barrier()"});
      },
      {1, 2});
}

TEST_P(Chain, PassesOverARankThatHasJustGotOverItsError) {
  run(3,
      [](GroupCoordinator& world, int rank) {
        auto near = world.split_group({{0, 1}});
        auto far = world.split_group({{1, 2}});
        auto alone = world.split_group({{1}});
        stage::meet(0, 3);
        if (rank == 2) return stage::stop();
        stage::await_stopped(2);
        stage::meet(1, 2);
        if (rank == 1) {
          expect_error(error_of([&] { far->barrier(one_second); }), ErrorCode::timeout, {2});
          alone->barrier();
          return stage::await(2);
        }
        expect_error(error_of([&] { near->barrier({.timeout = 1250ms}); }), ErrorCode::timeout, {2});
        stage::arrive(2);
      },
      {2});
}

TEST_P(Chain, PassesOverARankThatIsBusyWithItsError) {
  run(3,
      [](GroupCoordinator& world, int rank) {
        auto near = world.split_group({{0, 1}});
        auto far = world.split_group({{1, 2}});
        stage::meet(0, 3);
        if (rank == 2) stage::die();
        if (rank == 1) {
          expect_lost(2, [&] { far->barrier(); });
          far.reset();
          stage::arrive(1);
          return stage::await(2);
        }
        stage::await(1);
        expect_error(error_of([&] { near->barrier({.timeout = 300ms}); }), ErrorCode::timeout, {2},
                     {"had an error because of world rank 2"});
        stage::arrive(2);
      },
      {2});
}

TEST_P(NoFault, WhenARankIsSlowWithinTheDeadline) {
  run(3, [](GroupCoordinator& world, int rank) {
    if (rank == 2) stage::stop();
    if (rank == 1) {
      stage::await_stopped(2);
      sleep_for(700ms);
      stage::resume(2);
    }
    world.barrier({.timeout = 3s});
    expect_working(world);
  });
}

TEST_P(NoFault, WhenARankExitsRightAfterItsLastCall) {
  for (int trial = 0; trial < 6; ++trial) {
    run(4,
        [=](GroupCoordinator& world, int rank) {
          const std::size_t count = trial % 2 == 0 ? few : many;
          Floats data(count, static_cast<float>(rank));
          Floats all(rank == 0 ? 4 * count : 0);
          if (trial < 4) {
            world.gather(data, all, 0);
          } else if (rank > 0) {
            world.send(data, 0);
          } else {
            // Small messages wait for their receives, long after the senders have gone.
            if (count == few) stage::await(0, 3);
            for (int from = 1; from < 4; ++from)
              world.recv(std::span(all).subspan(from * count, count), from);
          }
          stage::arrive(0);
          // A rank that skips its destructors fails the transfers that others wait for, so those leave in
          // order.
          if (rank > 0 && (trial == 2 || trial == 3)) ::_exit(0);
          for (std::size_t from = 1; from < 4 && rank == 0; ++from) {
            EXPECT_EQ(std::ranges::count(all, static_cast<float>(from)), count);
          }
        },
        {1, 2, 3});
  }
}

// Rank 1 stalls on writing its output, when rank 2 already has all that it needs.
TEST(NoFaultOnTcp, WhenARankFinishesAndExitsWhileTwoOthersAreStillInTheCall) {
  const auto body = [] {
    GroupCoordinator world = init({.device = Device::cpu()});
    const std::array<std::size_t, 3> counts = {200'000, 1, 1};
    const Floats in(200'002, 1);
    constexpr std::size_t bytes = 1 << 20;
    static void* const memory =
        ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const std::span out(static_cast<float*>(memory), counts[world.rank()]);
    world.reduce_scatter_v(in, counts, out);  // opens the connections
    std::ranges::fill(out, 0);
    if (world.rank() == 1) {
      struct sigaction stall{};
      stall.sa_handler = [](int) {
        ::sleep(1);
        ::mprotect(memory, bytes, PROT_READ | PROT_WRITE);
      };
      ASSERT_EQ(::sigaction(SIGSEGV, &stall, nullptr), 0);
      ASSERT_EQ(::mprotect(memory, bytes, PROT_NONE), 0);
    }
    world.reduce_scatter_v(in, counts, out);
    EXPECT_EQ(std::ranges::count(out, 3), std::ssize(out));
    if (world.rank() == 2) ::_exit(0);
  };
  const auto own_hosts = [](int rank) { return Variables{{"COLLECTIVES_HOST_ID", std::to_string(rank)}}; };
  testing::run_ranks(3, body, {.environment = own_hosts, .may_die = {2}});
}

TEST_P(NoFault, WhenARankThatNobodyNeedsHasLeft) {
  run(3, [](GroupCoordinator& world, int rank) {
    Floats data(few);
    if (rank == 0) world.recv(data, 2);
    if (rank == 2) {
      sleep_for(600ms);
      world.send(data, 0);
    }
  });
}

}  // namespace
}  // namespace collectives::test
