// What a rank's threads share: async(), Work, the recorder, the control plane and the store.
#include <fstream>
#include <latch>

#include "base/text.h"
#include "bootstrap/store/client.h"
#include "groups/child.h"
#include "threads/ranks.h"

namespace collectives::detail {
namespace {

using soak::Kind;
using State = CallRecord::State;

TEST(Threads, QueuedAndDirectCallsTakeTurns) {
  on_ranks(3, [](GroupCoordinator& world) {
    int turn = 0;  // not atomic: the library must order the caller and the worker
    std::vector<Work> queued;
    for (int call = 0; call < 30; ++call) {
      const auto take_turn = [&, call] {
        check_call(world, {.kind = call % 2 == 0 ? Kind::all_reduce : Kind::exchange, .count = 9, .root = 1});
        EXPECT_EQ(turn++, call);
      };
      if ((call + world.rank()) % 3 == 0) {
        take_turn();
      } else {
        queued.push_back(world.async(take_turn));
      }
    }
    world.synchronize();
    EXPECT_EQ(turn, 30);
  });
}

TEST(Threads, SeveralMarkGradientsWhileAReceiveFromAnyRankWaits) {
  on_ranks(2, [](GroupCoordinator& world) {
    std::array<std::array<int, 3>, 4> gradients{};
    GradientBuckets buckets(world, {gradients.begin(), gradients.end()}, {.bucket_bytes = 24});
    std::array<int, 1> message{};
    for (int step = 0; step < 5; ++step) {
      int sender = -1;
      Work receive = world.irecv_any(message, sender);
      std::vector<std::jthread> threads;
      threads.reserve(gradients.size());
      for (auto& gradient : gradients) {
        threads.emplace_back([&] {
          gradient.fill(step);
          buckets.mark_ready(gradient);
        });
      }
      world.send(std::array{step}, 1 - world.rank());
      threads.clear();
      buckets.wait();
      receive.wait();
      EXPECT_EQ(sender, 1 - world.rank());
      for (const auto& gradient : gradients) EXPECT_EQ(gradient[2], step + message[0]);
    }
  });
}

TEST(Threads, AQueuedWaitForATransferBlamesThePeerAndNotTheQueue) {
  on_ranks(2, [](GroupCoordinator& world) {
    if (world.rank() == 1) return;
    std::array<int, 1> never_sent{};
    std::latch posted(1);
    Work queued = world.async([&] {
      Work receive = world.irecv(never_sent, 1, 0, {.timeout = Milliseconds(700)});
      posted.count_down();
      receive.wait();
    });
    posted.wait();
    expect_error(error_from([&] { world.synchronize({.timeout = Milliseconds(400)}); }), ErrorCode::timeout,
                 "recv(int32 x 1", {1});
  });
}

TEST(Threads, WorkIsPolledOnOneThreadWhileAnotherCalls) {
  on_ranks(2, [](GroupCoordinator& world) {
    const std::vector sent(100'000, world.rank());
    std::vector received(sent.size(), -1);
    int callbacks = 0;
    Work receive = world.irecv(received, world.next_rank(), 99);
    receive.on_completion([&](const std::exception_ptr& error) { callbacks += error ? 100 : 1; });
    std::jthread poller([&] {
      while (!receive.test() && !receive.wait_for(Milliseconds(1))) {
      }
      EXPECT_EQ(callbacks, 1);
      EXPECT_TRUE(received == std::vector(sent.size(), world.next_rank()));
    });
    check_every_kind(world, 100);
    world.send(sent, world.next_rank(), 99);
  });
}

TEST(Threads, TheLastHandleOfAGroupMayGoInACallback) {
  on_ranks(2, [](GroupCoordinator& world) {
    std::optional<GroupCoordinator> child = world.split_group({{0, 1}});
    std::array value = {7 * world.rank()};
    if (world.rank() == 1) {
      world.barrier();
      return child->send(value, 0);
    }
    const std::weak_ptr<Group> group = Access::groups_of(*child).cpu;
    auto receive = std::make_shared<Work>(child->irecv(value, 1));
    std::latch finished(1);
    receive->on_completion([receive, &finished](const std::exception_ptr&) { finished.count_down(); });
    receive.reset();
    child.reset();
    world.barrier();
    finished.wait();
    EXPECT_EQ(value[0], 7);
    await([&] { return group.expired(); });
  });
}

TEST(Threads, EachUsesAGroupOfItsOwn) {
  on_ranks(3, [](GroupCoordinator& world) {
    std::vector groups = {*world.split_group({{2, 1, 0}}), world.new_group({1, 2, 0}, "second"), world};
    on_threads(3, [&](int index) {
      GroupCoordinator child = *groups[index].split_group({{0, 2, 1}});
      check_every_kind(child, 500);
      return child;
    });
  });
}

TEST(Threads, TheNetworkCarriesEveryOperation) {
  on_ranks(
      3,
      [](GroupCoordinator& world) {
        for (const std::size_t count : {3, 40'000}) check_every_kind(world, count);
      },
      BackendKind::tcp);
}

TEST(Threads, AbortReleasesCallersWorkersAndTransfers) {
  std::latch waiting(2);
  on_ranks(3, [&](GroupCoordinator& world) {
    if (world.rank() == 2) {
      waiting.wait();
      on_threads(2, [&](int) { return world.abort(), 0; });
      return;
    }
    std::array<int, 1> never_sent{};
    Work receive = world.irecv(never_sent, 2);
    Work queued = world.async([&] { world.barrier(); });
    waiting.count_down();
    expect_error(error_from([&] { world.barrier(); }), ErrorCode::aborted, "called abort()", {2});
    for (Work* work : {&receive, &queued}) {
      expect_error(error_from([&] { work->wait(); }), ErrorCode::aborted, "called abort()", {2});
    }
  });
}

// The moment at which a parent's failure ends a split on only some ranks cannot be hit on purpose.
TEST(Threads, AFailureThatEndsASplitOnOneRankReachesTheChildsOthers) {
  std::latch made(2);
  on_ranks(2, [&](GroupCoordinator& world) {
    GroupCoordinator child = *world.split_group({{0, 1}});
    made.arrive_and_wait();
    const Error error = error_from([&] {
      if (world.rank() == 1) return child.barrier();
      const GroupPair groups = Access::groups_of(child);
      const ChildGuard guard(Access::cpu_group_of(world).team(), groups);
      world.abort();
      world.barrier();
    });
    expect_error(error, ErrorCode::aborted, "called abort()", {0});
  });
}

TEST(Threads, ALateRankIsNamedAndLeftBehind) {
  std::latch shrunk(2);
  on_ranks(3, [&](GroupCoordinator& world) {
    world.barrier();
    if (world.rank() == 2) {
      shrunk.wait();
      EXPECT_EQ(error_from([&] { world.shrink(); }).code(), ErrorCode::aborted);
      return;
    }
    world.exchange({Transfer::send({}, 1 - world.rank()), Transfer::recv({}, 1 - world.rank())});
    expect_error(error_from([&] { world.barrier({.timeout = Milliseconds(500)}); }), ErrorCode::timeout,
                 "has not made the call", {2});
    GroupCoordinator rest = world.shrink();
    shrunk.count_down();
    EXPECT_THAT(rest.ranks(), ElementsAre(0, 1));
    check_every_kind(rest, 10);
  });
}

TEST(Threads, ARankThatLeavesIsNamed) {
  on_ranks(3, [](GroupCoordinator& world) {
    GroupCoordinator child = *world.split_group({{0, 1, 2}});
    if (world.rank() == 1) return;
    expect_error(error_from([&] { child.barrier(); }), ErrorCode::peer_lost, "left the group", {1});
  });
}

TEST(Threads, TheStoreGivesAllOfThemOneWinner) {
  std::array<std::vector<std::string>, 3> winners;
  on_ranks(3, [&](GroupCoordinator& world) {
    StoreClient& store = *Access::cpu_group_of(world).team().plane()->world().job->store.client;
    winners.at(world.rank()) = on_threads(3, [&](int thread) {
      return store.set_if_absent("winner", fmt::format("{}.{}", world.rank(), thread), in_ample_time());
    });
  });
  EXPECT_THAT(winners, ::testing::Each(std::vector(3, winners[0][0])));
}

auto is_record(std::uint64_t sequence, const std::string& call, State state) {
  return ::testing::FieldsAre(sequence, call, state);
}

std::vector<CallRecord> last_calls(const Communicator& group, std::ptrdiff_t count) {
  const std::vector<CallRecord> calls = group.recent_calls();
  return {calls.end() - std::min(count, std::ssize(calls)), calls.end()};
}

TEST(RecentCalls, ShowEachStateAndOutliveAFailure) {
  on_ranks(1, [](GroupCoordinator& world) {
    std::array<float, 3> data{};
    world.all_reduce(data, ReduceOp::max);
    EXPECT_THROW(world.broadcast(data, 5), Error);
    world.async([&] { world.barrier(); }).wait();
    EXPECT_THAT(
        last_calls(world, 3),
        ElementsAre(is_record(1, "all_reduce(float32 x 3, max)", State::returned),
                    is_record(2, "broadcast", State::refused), is_record(3, "barrier()", State::returned)));
  });
  on_ranks(2, [](GroupCoordinator& world) {
    if (world.rank() == 1) return;
    const std::string call = "recv(int32 x 2, from rank 1, tag 4)";
    std::jthread observer([&] {
      await([&] { return world.recent_calls().back().call == call; });
      EXPECT_THAT(world.recent_calls().back(), is_record(0, call, State::running));
      world.abort();
    });
    std::array<int, 2> never_sent{};
    EXPECT_THROW(world.recv(never_sent, 1, 4), Error);
    // Calls on a failed group do not push out the one that failed.
    EXPECT_THROW(world.barrier(), Error);
    EXPECT_THAT(world.recent_calls().back(), is_record(0, call, State::failed));
  });
}

TEST(RecentCalls, AreTheLast64OfTheirOwnGroup) {
  on_ranks(1, [](GroupCoordinator& world) {
    for (std::uint64_t made = 1; made <= 300; ++made) {
      world.barrier();
      if (made < 64) continue;
      const std::vector<CallRecord> calls = world.recent_calls();
      ASSERT_EQ(calls.size(), 64);
      ASSERT_EQ(calls.front().sequence, made - 63);
      ASSERT_EQ(calls.back().sequence, made);
    }
    world.device_group().barrier();
    EXPECT_EQ(world.device_group().recent_calls().back().sequence, 1);
    EXPECT_EQ(world.cpu_group().recent_calls().back().sequence, 300);
    const std::vector<CallRecord> both = world.recent_calls();
    ASSERT_EQ(both.size(), 64);
    EXPECT_EQ(both[62].sequence, 300);
    EXPECT_EQ(both[63].sequence, 1);
  });
}

TEST(RecentCalls, AreNeverTornWhileTheyAreWritten) {
  on_ranks(1, [](GroupCoordinator& world) {
    constexpr std::size_t period = 101;  // prime to the ring's length, so that a slot's next call differs
    std::latch full(1);
    const std::jthread writer([&](const std::stop_token& stop) {
      std::array<int, period> data{};
      for (std::uint64_t sequence = 1; !stop.stop_requested(); ++sequence) {
        world.all_reduce(std::span(data).first(sequence % period));
        if (sequence == 64) full.count_down();
      }
    });
    full.wait();
    for (int reading = 0; reading < 500; ++reading) {
      const std::vector<CallRecord> calls = world.recent_calls();
      ASSERT_EQ(calls.size(), 64);
      for (std::uint64_t sequence = calls.front().sequence; const CallRecord& record : calls) {
        ASSERT_EQ(record.sequence, sequence++);
        ASSERT_EQ(record.call, fmt::format("all_reduce(int32 x {}, sum)", record.sequence % period));
        ASSERT_TRUE(record.state == State::returned || &record == &calls.back());
      }
    }
  });
}

TEST(Threads, AllAddToOneTrace) {
  const std::string path = ::testing::TempDir() + "collectives-" + random_hex(8);
  {
    Tracer tracer(path, 0, 1, {});
    on_threads(3, [&](int) {
      for (int span = 0; span < 400; ++span)
        tracer.add_span({.name = "step",
                         .category = "user",
                         .arguments = {},
                         .start = Clock::now(),
                         .end = Clock::now()});
      return 0;
    });
  }
  std::ifstream file(path);
  int spans = 0;
  for (std::string line; std::getline(file, line);) spans += line.starts_with(R"({"name":"step")") ? 1 : 0;
  EXPECT_EQ(spans, 1200);
  EXPECT_EQ(std::remove(path.c_str()), 0);
}

}  // namespace
}  // namespace collectives::detail
