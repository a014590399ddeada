// One thing that a rank has going on must not hold up, hide or reorder another.
#include <algorithm>
#include <atomic>
#include <thread>

#include "faults/stage.h"

namespace collectives::test {
namespace {

ON_EACH_BACKEND(Crosstalk);

TEST_P(Crosstalk, UnwantedMessagesHoldBackTheirSenderAndThenArriveInOrder) {
  run(3, [](GroupCoordinator& world, int rank) {
    if (rank == 2) return;
    constexpr int messages = 4000;  // 64 MB
    constexpr int stop_tag = 1;
    std::vector<std::int32_t> data(4000);
    std::array<std::int32_t, 1> sent_unasked{};
    if (rank == 0) {
      for (int index = 0; index < messages; ++index) {
        std::ranges::fill(data, index);
        // Every tenth is empty.
        Work sending = world.isend(std::span(data).first(index % 10 == 0 ? 0 : data.size()), 1);
        if (sent_unasked[0] == 0 && (!sending.wait_for(500ms) || index == messages - 1)) {
          sent_unasked[0] = index + 1;
          world.send(sent_unasked, 1, stop_tag);
        }
        sending.wait();
      }
      return;
    }
    world.recv(sent_unasked, 0, stop_tag);
    EXPECT_LT(sent_unasked[0], messages / 2);
    for (int index = 0; index < messages; ++index) {
      const std::span part = std::span(data).first(index % 10 == 0 ? 0 : data.size());
      world.recv(part, 0);
      ASSERT_EQ(std::ranges::count(part, index), std::ssize(part));
    }
  });
}

TEST_P(Crosstalk, OtherTrafficDoesNotPutOffADeadline) {
  run(3, [](GroupCoordinator& world, int rank) {
    std::array<float, few> data{};
    const Error error = error_of([&] {
      if (rank == 0) {
        // Enough to keep messages moving for much longer than the deadline.
        std::vector<float> sink(many);
        std::vector<Work> receives;
        receives.reserve(20'000);
        while (receives.size() < receives.capacity()) receives.push_back(world.irecv(sink, 1));
        stage::mark_fault();
        world.recv(data, 2, 0, {.timeout = 500ms});
      }
      const std::vector<float> source(many);
      while (rank == 1) world.send(source, 0);
      stage::await(0);
      world.barrier();
    });
    stage::arrive(0);
    expect_error(error, ErrorCode::timeout, {2});
    if (rank == 0) expect_within(3s);
  });
}

TEST_P(Crosstalk, AStoppedPeerHoldsUpNoOtherPeersTransfer) {
  run(5, [](GroupCoordinator& world, int rank) {
    std::vector<float> huge(rank % 2 == 0 && rank != 4 ? 20 * many : 0, 1);
    std::vector<float> large(many, static_cast<float>(rank));
    if (rank == 2) {
      Work sending = world.isend(huge, 0);
      stage::arrive(0);
      stage::await(1);
      stage::stop();
    } else if (rank == 4) {
      stage::await_stopped(2);
      world.send(large, 0);
    } else if (rank == 0) {
      stage::await(0);
      Work held_up = world.irecv(huge, 2);
      std::this_thread::sleep_for(2ms);
      stage::arrive(1);
      stage::await_stopped(2);
      Work other = world.irecv(large, 4);
      EXPECT_TRUE(other.wait_for(10s));
      stage::resume(2);
      other.wait();
      held_up.wait();
      EXPECT_EQ(large.back(), 4);
    }
    world.barrier();
  });
}

TEST_P(Crosstalk, AbortReleasesACallThatWaitsBehindAnotherGroupsTask) {
  run(3, [](GroupCoordinator& world, int rank) {
    if (rank == 2) return;
    GroupCoordinator other = subgroup(world, {0, 1}, "other");
    std::array<float, few> data{};
    if (rank == 1) {
      stage::await(0);
      stage::mark_fault();
      world.abort();
      stage::await(1);
      return other.send(data, 0);
    }
    Work task = world.async([&] {
      stage::arrive(0);
      other.recv(data, 1, 0, {.timeout = no_timeout});
    });
    expect_error(error_of([&] { world.barrier(); }), ErrorCode::aborted, {1});
    expect_within(1s);
    stage::arrive(1);
    task.wait();
  });
}

COLLECTIVES_TEST(QueueOrder, ACallbacksTaskGoesToTheBack, 1) {
  GroupCoordinator world = init({.device = Device::cpu()});
  std::atomic<bool> go = false;
  std::string order;
  Work last;
  Work first = world.async([&] {
    go.wait(false);
    order += 'a';
  });
  Work second = world.async([&] { order += 'b'; });
  first.on_completion([&](const std::exception_ptr&) { last = world.async([&] { order += 'c'; }); });
  go = true;
  go.notify_one();
  world.synchronize();
  EXPECT_EQ(order, "abc");
}

COLLECTIVES_TEST(QueueOrder, TheDeviceGroupWaitsForItsCoordinatorsTasks, 2) {
  GroupCoordinator world = init({.device = Device::cpu()});
  std::string order;
  const auto slow_task = [&] {
    std::this_thread::sleep_for(100ms);
    world.device_group().barrier();
    order += 'a';
  };
  Work first = world.async(slow_task);
  world.device_group().barrier();
  order += 'b';
  Work second = world.async(slow_task);
  world.device_group().async([&] { order += 'c'; }).wait();
  EXPECT_EQ(order, "abac");
}

// The receiver would ask for a pause on its way to the last message, but there is nobody left to ask.
TEST(Backlog, OfARankThatHasLeftIsStillReceived) {
  const auto body = [] {
    std::vector<std::uint8_t> piece(32 << 10, 1);
    std::optional world(init({.device = Device::cpu()}));
    if (world->rank() == 1) {
      for (const int tag : {2, 3}) {
        for (int count = 0; count < 72; ++count) world->send(piece, 0, 1);
        world->send(piece, 0, tag);
      }
      world.reset();
      return stage::arrive(0);
    }
    world->recv(piece, 1, 2);
    stage::await(0);
    std::this_thread::sleep_for(500ms);  // for the library to find the end of the stream
    world->recv(piece, 1, 3);
    for (int count = 0; count < 2 * 72; ++count) world->recv(piece, 1, 1);
  };
  stage::run_staged(2, body, {.environment = [](int) { return asking_for("tcp"); }});
}

}  // namespace
}  // namespace collectives::test
