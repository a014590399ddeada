// Calls from the wrong thread, and errors that their caller did not take.
#include <gmock/gmock.h>

#include <cstdlib>
#include <future>
#include <thread>

#include "faults/stage.h"
#include "support/captured_log.h"

namespace collectives::test {
namespace {

using ::testing::HasSubstr;

using Callers = OnEachBackend;
INSTANTIATE_TEST_SUITE_P(Faults, Callers, ::testing::Values("shm", "tcp"),
                         [](const auto& test) { return test.param; });

void drop_failed_work(Communicator& group) {
  const Work dropped = group.async([] { throw std::domain_error("no gradient"); });
}

/// Starts `call` on another thread, and returns once the group shows it running.
std::future<void> start_call(Communicator& group, std::function<void()> call) {
  std::future<void> running = std::async(std::launch::async, std::move(call));
  while (group.recent_calls().back().state != CallRecord::State::running) std::this_thread::yield();
  return running;
}

TEST_P(Callers, ADroppedErrorIsThrownOnceByTheNextCall) {
  run(2, [](GroupCoordinator& world, int rank) {
    std::vector<float> data = {1};
    const std::vector<std::function<void()>> calls = {[&] { world.synchronize(); },
                                                      [&] { world.all_reduce(data); },
                                                      [&] { world.cpu_group().barrier(); },
                                                      [&] { world.send(data, 1 - rank); },
                                                      [&] { world.irecv(data, 1 - rank).wait(); },
                                                      [&] { world.async([] {}).wait(); },
                                                      [&] { world.all_gather_bytes("x"); },
                                                      [&] { world.split_group({{0, 1}}); }};
    const CapturedLog log;
    for (const auto& call : calls) {
      drop_failed_work(world);
      EXPECT_THROW(call(), std::domain_error);
      expect_working(world);
    }
    Work overwritten = world.device_group().async([&] { world.device_group().broadcast(data, 9); });
    overwritten = Work();
    expect_error(error_of([&] { world.synchronize(); }), ErrorCode::invalid_argument, {}, {"root"});
    world.synchronize();
    EXPECT_EQ(log.text(), "");
  });
}

TEST_P(Callers, ACollectiveThatThrowsADroppedErrorIsNotPairedWithALaterOne) {
  run(2, [](GroupCoordinator& world, int rank) {
    std::vector<float> data = {1};
    if (rank == 0) {
      drop_failed_work(world);
      EXPECT_THROW(world.all_reduce(data), std::domain_error);
    }
    expect_error(error_of([&] { world.all_reduce(data); }), ErrorCode::contract_violation, {},
                 {"sequence number"});
  });
}

TEST_P(Callers, AnErrorThatNobodyTakesIsLogged) {
  run(2, [](GroupCoordinator& world, int rank) {
    const CapturedLog log;
    std::vector<float> data(2);
    std::optional<GroupCoordinator> group = world.split_group({{0, 1}});
    drop_failed_work(*group);
    EXPECT_EQ(log.text(), "");
    group = world.split_group({{0, 1}});
    EXPECT_THAT(log.text(), HasSubstr("no gradient"));
    std::ignore = Work(group->async([&] { group->all_reduce(std::span(data).first(1 + rank)); }));
    group.reset();
    EXPECT_THAT(log.text(), HasSubstr("disagree on the count"));
    // Taking an error inside the function is not taking it from the function's Work.
    group = world.split_group({{0, 1}});
    world.barrier();
    if (rank == 1) {
      stage::await(0);
      return group->abort();
    }
    std::ignore = Work(group->async([&] {
      Work receive = group->irecv(data, 1);
      stage::arrive(0);
      receive.wait();
    }));
    group.reset();
    EXPECT_THAT(log.text(), HasSubstr("called abort"));
  });
}

TEST_P(Callers, AnErrorThatWasTakenIsNotLogged) {
  run(2, [](GroupCoordinator& world, int /*rank*/) {
    const CapturedLog log;
    std::vector<float> data(2);
    std::optional<GroupCoordinator> group = world.split_group({{0, 1}});
    group->async([] { throw std::domain_error("seen"); }).on_completion([](const std::exception_ptr&) {});
    {
      const Work pending = group->irecv(data, group->next_rank());
      world.barrier();
      group->abort();
      EXPECT_THROW(group->barrier(), Error);
    }
    group.reset();
    EXPECT_EQ(log.text(), "");
  });
}

TEST(CallersDeathTest, AnErrorThatNobodyTakesIsLoggedByExit) {
  const auto exit_with_group = [] {
    GroupCoordinator world = init();
    drop_failed_work(world);
    std::exit(0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_group(), ::testing::ExitedWithCode(0), "no gradient");
}

TEST_P(Callers, ASecondThreadIsRefusedAndTheFirstCallFinishes) {
  run(2, [](GroupCoordinator& world, int rank) {
    std::vector<float> first = {1};
    std::vector<float> second = {100};
    const auto expect_refused = [](const std::function<void()>& call) {
      expect_error(error_of(call), ErrorCode::invalid_argument, {}, {"another thread"});
    };
    // Each rank has a collective refused in its turn, so their numbers agree again.
    for (const int crowded : {0, 1}) {
      if (rank != crowded) {
        stage::await(crowded);
        world.send(first, crowded);
        continue;
      }
      std::future<void> running = start_call(world, [&] { world.recv(first, 1 - rank); });
      expect_refused([&] { world.all_reduce(second); });
      expect_refused([&] { world.send(second, 1 - rank); });
      expect_refused([&] { world.cpu_group().isend(second, 1 - rank).wait(); });
      expect_refused([&] { world.send_bytes("x", 1 - rank); });
      expect_refused([&] { world.new_group({rank}, "alone"); });
      expect_refused([&] { world.async([&] { world.recv(second, 1 - rank); }).wait(); });
      stage::arrive(crowded);
      running.get();
    }
    EXPECT_EQ(first[0], 1);
    expect_working(world);
  });
}

TEST_P(Callers, ACollectiveThatASecondThreadLostIsNotPairedWithALaterOne) {
  run(2, [](GroupCoordinator& world, int rank) {
    std::vector<float> first = {1};
    std::vector<float> second = {100};
    if (rank == 0) {
      std::future<void> running = start_call(world, [&] { world.all_reduce(first); });
      expect_error(error_of([&] { world.all_reduce(second); }), ErrorCode::invalid_argument, {});
      stage::arrive(0);
      running.get();
    } else {
      stage::await(0);
      world.all_reduce(first);
    }
    EXPECT_EQ(first[0], 2);
    expect_error(error_of([&] { world.all_reduce(second); }), ErrorCode::contract_violation, {});
  });
}

TEST_P(Callers, ACallbackMayStartATransferButNotWaitForItsGroup) {
  run(2, [](GroupCoordinator& world, int rank) {
    std::vector<float> mine = {static_cast<float>(rank)};
    std::vector<float> theirs = {-1};
    Work send;
    Work work = world.async([] {});
    work.on_completion([&](const std::exception_ptr&) {
      expect_error(error_of([&] { world.all_reduce(mine); }), ErrorCode::invalid_argument, {}, {"callback"});
      send = world.isend(mine, 1 - rank);
    });
    work.wait();
    world.recv(theirs, 1 - rank);
    send.wait();
    EXPECT_EQ(theirs[0], 1 - rank);
    expect_working(world);
  });
}

TEST_P(Callers, ACallbackStartsTransfersAndTasksWhileAnotherThreadIsInACall) {
  run(2, [](GroupCoordinator& world, int rank) {
    std::array<std::vector<float>, 4> data;
    data.fill({static_cast<float>(rank)});
    if (rank == 1) {
      stage::await(0);
      world.send(data[0], 0, 0);
      world.recv(data[1], 0, 1);
      world.send(data[2], 0, 2);
      world.recv(data[3], 0, 3);
      EXPECT_EQ(data[1][0] + data[3][0], 0);
      return;
    }
    Work send;
    Work task;
    Work first = world.irecv(data[0], 1, 0);
    first.on_completion([&](const std::exception_ptr&) {
      send = world.isend(data[1], 1, 1);
      task = world.async([&] { world.send(data[3], 1, 3); });
    });
    std::future<void> running = start_call(world, [&] { world.recv(data[2], 1, 2); });
    stage::arrive(0);
    running.get();
    for (Work* work : {&first, &send, &task}) work->wait();
    EXPECT_EQ(data[0][0] + data[2][0], 2);
  });
}

}  // namespace
}  // namespace collectives::test
