// Misuse and lost ranks in the calls for trainers: tokens, buckets, quantizing, and receiving from any rank.
#include <cmath>
#include <thread>

#include "faults/stage.h"

namespace collectives::test {
namespace {

void expect_refused(const std::string& text, const std::function<void()>& call,
                    std::source_location caller = std::source_location::current()) {
  expect_error(error_of(call), ErrorCode::invalid_argument, {}, {text}, caller);
}

ON_EACH_BACKEND(Training);

TEST_P(Training, BadTokensAreRefusedBeforeAnythingIsSent) {
  run(3, [](GroupCoordinator& world, int /*rank*/) {
    expect_refused("the width is 0", [&] { TokenExchange(world, {}); });
    expect_refused("experts_per_rank is 40000, but must be from 1 to 21845",
                   [&] { TokenExchange(world, {40000, 1, 1}); });
    TokenExchange exchange(world, {.experts_per_rank = 2, .top_k = 2, .width = 3});
    std::vector<float> tokens(6, 1);
    std::vector<float> out(6);
    expect_refused("no dispatch()", [&] { exchange.combine(tokens, {}, out); });
    expect_refused("token 1 chooses expert 6", [&] { exchange.dispatch(tokens, std::array{0, 1, 2, 6}); });
    expect_refused("expert 4294967296", [&] { exchange.dispatch(tokens, std::array{0L, 1L, 2L, 1L << 32}); });
    expect_refused("must have 2 x 2", [&] { exchange.dispatch(tokens, std::array{0, 1}); });
    expect_refused("int32 or int64", [&] { exchange.dispatch(tokens, std::array{0.F, 0.F, 0.F, 0.F}); });
    expect_refused("multiple of the width",
                   [&] { exchange.dispatch(std::vector<float>(5), std::array{0, 1}); });
    const int first = 2 * world.next_rank();
    const Buffer rows = exchange.dispatch(tokens, std::array{first, first + 1, first, first});
    expect_refused("rows of the last dispatch", [&] { exchange.dispatch(rows, std::vector(8, 0)); });
    expect_refused("must have 4 x 3", [&] { exchange.combine(tokens, {}, out); });
    expect_refused("`weights` is float64", [&] { exchange.combine(rows, std::vector<double>(4), out); });
    expect_refused("overlaps", [&] { exchange.combine(rows, {}, Buffer(rows.data(), 6, rows.type())); });
    exchange.combine(rows, {}, out);
    EXPECT_EQ(out, std::vector<float>(6, 2));
  });
}

TEST_P(Training, ARankThatDiffersInItsTokensIsNamed) {
  run(3, [](GroupCoordinator& world, int rank) {
    expect_error(error_of([&] { TokenExchange(world, {.width = rank == 1 ? 2U : 1U}); }),
                 ErrorCode::contract_violation, {1}, {"width 2"});
    TokenExchange first(world, {.width = 1});
    TokenExchange second(world, {.width = 1});
    expect_error(error_of([&] { (rank == 2 ? second : first).dispatch(std::array{1.F}, std::array{0}); }),
                 ErrorCode::contract_violation, {2}, {"dispatch()", "the same TokenExchange"});
  });
}

TEST_P(Training, AnExpertsRankThatDiesIsNamed) {
  run(3,
      [](GroupCoordinator& world, int rank) {
        TokenExchange exchange(world, {.width = 1});
        const Buffer rows = exchange.dispatch(std::array{1.F}, std::array{world.next_rank()});
        stage::meet(0, 3);
        if (rank == 1) stage::die();
        std::array<float, 1> out{};
        expect_error(error_of([&] { exchange.combine(rows, {}, out); }), ErrorCode::peer_lost, {1},
                     {"combine()"});
      },
      {1});
}

TEST_P(Training, BadGradientsAreRefusedAndDifferentOnesNamed) {
  run(3, [](GroupCoordinator& world, int rank) {
    std::vector<float> one(8, 1);
    std::vector<float> other(rank == 1 ? 9 : 8);
    expect_refused("gradients 0 and 1 overlap",
                   [&] { GradientBuckets(world, {std::span(one).subspan(4), one}); });
    expect_refused("bit_or needs integers", [&] { GradientBuckets(world, {one}, {.op = ReduceOp::bit_or}); });
    expect_error(error_of([&] { GradientBuckets(world, {one, other}); }), ErrorCode::contract_violation, {1},
                 {"17 elements"});
    GradientBuckets buckets(world, {one}, {.op = ReduceOp::sum});
    expect_refused("not one of the gradients", [&] { buckets.mark_ready(other); });
    buckets.mark_ready(one);
    expect_refused("marked already", [&] { buckets.mark_ready(one); });
    buckets.wait();
    EXPECT_EQ(one, std::vector<float>(8, 3));
  });
}

// Rank 0's wait() ends although the others have yet to call theirs.
TEST_P(Training, BucketsMoveBeforeTheWaitAndNameADeadRankOnlyThere) {
  run(3,
      [](GroupCoordinator& world, int rank) {
        std::vector<float> first(many, 1);
        std::vector<float> last(few, 1);
        GradientBuckets buckets(world, {first, last});
        buckets.mark_ready(first);
        buckets.mark_ready(last);
        if (rank != 0) stage::await(0);
        buckets.wait();
        stage::arrive(0);
        EXPECT_EQ(first.back() + last.back(), 6);
        stage::meet(1, 3);
        if (rank == 2) stage::die();
        error_of([&] { world.barrier(); });
        buckets.mark_ready(last);
        buckets.mark_ready(first);
        expect_error(error_of([&] { buckets.wait(); }), ErrorCode::peer_lost, {2}, {"world/gradients"});
      },
      {2});
}

TEST_P(Training, DroppingBucketsInMidStepWaitsForNobody) {
  run(3, [](GroupCoordinator& world, int rank) {
    std::vector<float> gradient(few);
    std::optional<GradientBuckets> buckets(std::in_place, world, std::vector<Buffer>{gradient});
    if (rank == 1) {
      buckets->mark_ready(gradient);
      std::this_thread::sleep_for(20ms);  // in which the bucket starts
      buckets.reset();
    }
    world.barrier();
    if (rank != 1) expect_error(error_of([&] { buckets->wait(); }), ErrorCode::peer_lost, {1});
  });
}

TEST_P(Training, QuantizingSavesThreeQuartersKeepsInfinitiesVisibleAndNeedsAllRanks) {
  run(3, [](GroupCoordinator& world, int rank) {
    std::vector<float> data(many, 1);
    const auto bytes_sent = [&](bool quantize) {
      const std::uint64_t before = world.traffic().network_bytes;
      data[1000] = rank == 1 ? INFINITY : 0;
      world.all_reduce(data, ReduceOp::avg, {.quantize = quantize});
      EXPECT_FALSE(std::isfinite(data[1000]));
      EXPECT_NEAR(data[2000], 1, 1e-6);
      return static_cast<double>(world.traffic().network_bytes - before);
    };
    const double exact = bytes_sent(false);
    EXPECT_LE(bytes_sent(true), 0.27 * exact + 200);
    expect_error(error_of([&] { world.all_reduce(data, ReduceOp::sum, {.quantize = rank == 2}); }),
                 ErrorCode::contract_violation, {2}, {"sum, quantized"});
  });
}

TEST_P(Training, AReceiveFromAnyRankOutlastsThoseThatLeaveButNotTheLast) {
  run(3, [](GroupCoordinator& world, int rank) {
    std::optional<GroupCoordinator> group = subgroup(world, {0, 1, 2}, "workers");
    std::array data{rank};
    if (rank == 0) {
      for (const int sender : {1, 2}) EXPECT_EQ(group->recv_any(data), sender);
      expect_error(error_of([&] { group->recv_any(data); }), ErrorCode::peer_lost, {1, 2},
                   {"recv_any(int32 x 1, tag 0)", "left the group"});
    } else {
      if (rank == 2) {
        stage::await(0);
        std::this_thread::sleep_for(700ms);  // longer than a wait allows for a departed rank's last message
      }
      group->send(data, 0);
      group.reset();
      stage::arrive(0);
    }
    stage::meet(1, 3);
  });
}

TEST_P(Training, AReceiveFromAnyRankEndsWhenOneDies) {
  run(3,
      [](GroupCoordinator& world, int rank) {
        std::array data{0};
        int sender = -1;
        stage::meet(0, 3);
        if (rank == 2) stage::die();
        const auto receive = [&] {
          if (rank == 0) return void(world.recv_any(data));
          for (Work work = world.irecv_any(data, sender); !work.test();) std::this_thread::sleep_for(1ms);
        };
        expect_error(error_of(receive), ErrorCode::peer_lost, {2});
        EXPECT_EQ(sender, -1);
      },
      {2});
}

TEST_P(Training, AReceiveFromAnyRankMustMatchItsMessage) {
  run(3, [](GroupCoordinator& world, int rank) {
    std::vector<int> data(2 + rank);
    const auto transfer = [&] {
      if (rank == 0) world.recv_any(data);
      if (rank == 2) world.send(data, 0);
      world.barrier();
    };
    expect_error(error_of(transfer), ErrorCode::contract_violation, {},
                 {"disagree on the count", "from rank 2"});
  });
}

}  // namespace
}  // namespace collectives::test
