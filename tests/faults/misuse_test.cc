// Failures that ranks bring about themselves: calls that do not match, refused calls and abort().
#include <algorithm>
#include <thread>

#include "faults/stage.h"

namespace collectives::test {
namespace {

using Floats = std::vector<float>;
using Counts = std::vector<std::size_t>;

ON_EACH_BACKEND(Mismatch);
ON_EACH_BACKEND(Refusal);
ON_EACH_BACKEND(Abort);

/// The error that `call` gets in a new group of all ranks. Every rank has it within a second.
Error error_in_new_group(GroupCoordinator& world, const std::function<void(GroupCoordinator&)>& call) {
  GroupCoordinator group = world.split_group({world.ranks()}, {.name = "trial"}).value();
  stage::mark_fault();
  Error error = error_of([&] { call(group); });
  expect_within(1s);
  return error;
}

void all_reduce_of(Communicator& group, std::size_t count, ReduceOp op = ReduceOp::sum) {
  Floats data(count);
  group.all_reduce(data, op);
}

TEST_P(Mismatch, BlamesTheMinorityForEachPartOfTheCall) {
  run(4, [](GroupCoordinator& world, int rank) {
    const bool odd = rank == 2;
    for (const std::size_t count : {few, many}) {
      const std::string floats = "float32 x " + std::to_string(count);
      const auto check = [&](const std::function<void(GroupCoordinator&)>& call, const std::string& point,
                             const std::string& most, const std::string& least) {
        expect_error(error_in_new_group(world, call), ErrorCode::contract_violation, {2},
                     {"group \"trial\" (world ranks 0-3), call #1", "disagree on the " + point,
                      "ranks 0, 1, 3: " + most, "rank 2 (world rank 2, pid ", "): " + least});
      };
      Floats data(count);
      std::vector<int> integers(count);
      const std::string sum = "all_reduce(" + floats + ", sum)";
      check([&](auto& group) { odd ? group.broadcast(data, 0) : group.all_reduce(data); }, "operation", sum,
            "broadcast(" + floats + ", root 0)");
      check([&](auto& group) { odd ? group.barrier() : group.all_reduce(data); }, "operation", sum,
            "barrier()");
      check([&](auto& group) { odd ? group.all_reduce(integers) : group.all_reduce(data); }, "type", sum,
            "all_reduce(int32 x ");
      check([&](auto& group) { group.all_reduce(data, odd ? ReduceOp::max : ReduceOp::sum); }, "reduction",
            sum, "all_reduce(" + floats + ", max)");
      check([&](auto& group) { group.broadcast(data, odd ? 2 : 0); }, "root",
            "broadcast(" + floats + ", root 0)", "broadcast(" + floats + ", root 2)");
      // With the other size, the odd rank would take another algorithm.
      for (const std::size_t other : {std::size_t{0}, count + 1, few + many - count}) {
        check([&](auto& group) { all_reduce_of(group, odd ? other : count); }, "count", sum,
              "all_reduce(float32 x " + std::to_string(other) + ", sum)");
      }
    }
    expect_working(world);
  });
}

TEST_P(Mismatch, BlamesNobodyInATie) {
  run(4, [](GroupCoordinator& world, int rank) {
    expect_error(
        error_in_new_group(world, [&](auto& group) { all_reduce_of(group, rank < 2 ? 100 : 200); }),
        ErrorCode::contract_violation, {},
        {"ranks 0, 1: all_reduce(float32 x 100, sum)", "ranks 2, 3: all_reduce(float32 x 200, sum)"});
    GroupCoordinator pair = world.split_group({{0, 3}, {2, 1}}).value();
    expect_error(error_of([&] { all_reduce_of(pair, 1, pair.rank() == 0 ? ReduceOp::sum : ReduceOp::max); }),
                 ErrorCode::contract_violation, {}, {"x 1, sum)", "x 1, max)"});
  });
}

TEST_P(Mismatch, NamesCulpritsByWorldRank) {
  run(4, [](GroupCoordinator& world, int rank) {
    auto group = world.split_group({{3, 0, 1}});
    if (!group) return;
    expect_error(error_of([&] { all_reduce_of(*group, rank == 3 ? 5 : 6); }), ErrorCode::contract_violation,
                 {3}, {"rank 0 (world rank 3, pid ", "ranks 1, 2: "});
  });
}

TEST_P(Mismatch, ComparesVariableCounts) {
  run(3, [](GroupCoordinator& world, int rank) {
    for (const std::size_t count : {few, many / 3}) {
      // The same total, and the same block for each rank itself.
      const Counts counts = rank == 1 ? Counts{count + 1, count, count - 1} : Counts(3, count);
      Floats whole(3 * count);
      Floats part(count);
      const std::vector<std::string> parts = {
          "disagree on the counts", "ranks 0, 2: ", "with counts " + std::to_string(count + 1) + ", "};
      expect_error(error_in_new_group(world, [&](auto& group) { group.all_gather_v(part, whole, counts); }),
                   ErrorCode::contract_violation, {1}, parts);
      expect_error(
          error_in_new_group(world, [&](auto& group) { group.reduce_scatter_v(whole, counts, part); }),
          ErrorCode::contract_violation, {1}, parts);
      Floats received(3 * count);
      const Counts even(3, count);
      expect_error(
          error_in_new_group(world, [&](auto& group) { group.all_to_all_v(whole, counts, received, even); }),
          ErrorCode::contract_violation, {1},
          {"rank 1 sends " + std::to_string(count + 1) + " elements to rank 0, which expects " +
           std::to_string(count)});
    }
  });
}

TEST_P(Mismatch, ComparesASendWithItsReceive) {
  run(3, [](GroupCoordinator& world, int rank) {
    const std::vector<std::pair<std::size_t, std::size_t>> sizes = {
        {8, 4}, {8, 16}, {8, 0}, {8, many}, {many, 8}, {many, many - 1}, {8, 8}};
    for (const int receiver : {1, 2}) {
      for (const auto& [sent, expected] : sizes) {
        const Floats message(sent, 1);
        Floats room(expected + 1, -1);
        const DataType type = sent == expected ? DataType::int32 : DataType::float32;
        const Error error = error_in_new_group(world, [&](auto& group) {
          if (rank == 0) group.send(message, receiver, 7);
          if (rank == receiver) group.recv(Buffer(room.data(), room.size() - 1, type), 0, 7);
          group.barrier();
        });
        expect_error(error, ErrorCode::contract_violation, {},
                     {sent == expected ? "disagree on the type" : "disagree on the count",
                      "send(float32 x " + std::to_string(sent) + ", to rank " + std::to_string(receiver),
                      " x " + std::to_string(expected) + ", from rank 0, tag 7)"});
        EXPECT_EQ(std::ranges::count(room, -1.0F), std::ssize(room));
      }
    }
  });
}

TEST_P(Mismatch, MakesEveryLaterCallThrowTheSameError) {
  run(3, [](GroupCoordinator& world, int rank) {
    const Error first = error_of([&] { all_reduce_of(world, rank == 0 ? 1 : 2); });
    Floats data(1);
    const std::vector<std::function<void()>> calls = {
        [&] { world.barrier(); },
        [&] { world.broadcast(data, 99); },
        [&] { world.send(data, world.next_rank()); },
        [&] { world.irecv(data, world.prev_rank()).wait(); },
        [&] { world.async([] { ADD_FAILURE() << "a failed group ran a task"; }).wait(); },
        [&] { world.synchronize(); },
        [&] { world.split_group({{0, 1}}); },
        [&] { world.new_group({rank}, "alone"); }};
    // One rank at a time, so that none of these calls can be waiting for another rank.
    stage::await(0, rank);
    for (const auto& call : calls) {
      const Error again = error_of(call);
      expect_error(again, ErrorCode::contract_violation, {0});
      EXPECT_STREQ(again.what(), first.what());
    }
    stage::arrive(0);
  });
}

TEST_P(Refusal, UsesUpASequenceNumber) {
  run(3, [](GroupCoordinator& world, int rank) {
    Floats data(few, 1);
    expect_error(error_of([&] { world.broadcast(data, 3); }), ErrorCode::invalid_argument, {}, {"call #1"});
    expect_working(world);

    // Rank 1's next call looks just like the one that the others are in, but must not be paired with it.
    if (rank == 1) {
      expect_error(error_of([&] { world.all_reduce(data, ReduceOp::bit_or); }), ErrorCode::invalid_argument,
                   {});
    }
    expect_error(
        error_of([&] { world.all_reduce(data); }), ErrorCode::contract_violation, {1},
        {"disagree on the sequence number", "ranks 0, 2: call #3 all_reduce", "): call #4 all_reduce"});
  });
}

TEST_P(Abort, FromAnotherThreadReleasesEveryKindOfWait) {
  run(5, [](GroupCoordinator& world, int rank) {
    Floats data(many);
    std::jthread aborter;
    if (rank == 1) {
      aborter = std::jthread([&] {
        stage::await(0, 5);
        std::this_thread::sleep_for(50ms);
        stage::mark_fault();
        world.abort();
      });
    }
    stage::arrive(0);
    const Error error = error_of([&] {
      if (rank == 0) world.send(data, 2, 1);
      if (rank == 1) world.all_reduce(data, ReduceOp::sum, {.timeout = no_timeout});
      if (rank == 2) world.recv(data, 4);
      if (rank == 3) world.new_group({3, 4}, "pair");
      if (rank == 4) world.barrier();
    });
    expect_within(1s);
    expect_error(error, ErrorCode::aborted, {1}, {"world rank 1 (pid ", "called abort()"});
    expect_error(error_of([&] { world.device_group().barrier(); }), ErrorCode::aborted, {1});
  });
}

TEST_P(Abort, RightAfterAGroupIsMadeShowsInItsFirstCall) {
  run(4, [](GroupCoordinator& world, int rank) {
    for (int round = 0; round < 4; ++round) {
      GroupCoordinator group = round % 2 == 0 ? world.split_group({{0, 1, 2, 3}}).value()
                                              : world.new_group({0, 1, 2, 3}, std::to_string(round));
      if (rank == round) group.abort();
      expect_error(error_of([&] { group.barrier(); }), ErrorCode::aborted, {round});
    }
  });
}

TEST_P(Abort, EndsPendingTransfersAndQueuedWork) {
  run(3, [](GroupCoordinator& world, int rank) {
    if (rank == 2) {
      stage::await(0, 2);
      stage::mark_fault();
      world.abort();
      return;
    }
    Floats data(many);
    const Floats unwanted(many);
    std::vector<Work> pending;
    pending.push_back(world.irecv(data, 1 - rank, 1));
    pending.push_back(world.isend(unwanted, 2));
    pending.push_back(world.async([&] { world.barrier(); }));
    pending.push_back(world.async([&] { world.barrier(); }));
    // They end though nobody waits for them.
    for (Work& work : pending) work.on_completion([&](const auto&) { stage::arrive(1 + rank); });
    stage::arrive(0);
    stage::await(1 + rank, 4);
    expect_within(1s);
    for (Work& work : pending) expect_error(error_of([&] { work.wait(); }), ErrorCode::aborted, {2});
  });
}

TEST_P(Abort, InTheMiddleOfTrafficSparesOtherGroups) {
  run(4, [](GroupCoordinator& world, int rank) {
    for (const std::size_t count : {few, many}) {
      GroupCoordinator group = world.split_group({{0, 1, 2, 3}}).value();
      world.barrier();
      std::jthread aborter;
      if (rank == 3) {
        aborter = std::jthread([&] {
          std::this_thread::sleep_for(30ms);
          stage::mark_fault();
          group.abort();
        });
      }
      Floats data(count);
      const Error error = error_of([&] {
        while (true) group.all_reduce(data);
      });
      expect_within(1s);
      expect_error(error, ErrorCode::aborted, {3});
      expect_working(world);
    }
  });
}

}  // namespace
}  // namespace collectives::test
