// The shared-memory protocol. Ranks normally map the segment at addresses of their own, which hides its
// races from ThreadSanitizer, so here they all use one mapping.
#include <barrier>
#include <numeric>
#include <random>

#include "backends/cpu/collectives.h"
#include "backends/cpu/messenger.h"
#include "backends/shm/shm_transport.h"
#include "channels/shm/shm_pipe.h"
#include "channels/tuning.h"
#include "groups/group.h"
#include "threads/ranks.h"

namespace collectives::detail {
namespace {

using soak::Kind;

class OneMappingBackend final : public Backend {
 public:
  OneMappingBackend(const Roster& roster, const Segment& shared, Team& team)
      : segment_(roster, shared),
        transport_(segment_, team),
        messenger_(team, &segment_.own_doorbell(),
                   [this](int peer, Doorbell&) { return make_shm_pipe(segment_, peer); }) {}

  std::string_view name() const noexcept override { return "shm"; }
  void run(const Op& op, Stream /*stream*/, Watch& watch) override { collectives_.run(op, watch); }
  void exchange(std::span<const Transfer> transfers, Stream /*stream*/, Watch& watch) override {
    messenger_.exchange(transfers, watch);
  }
  std::shared_ptr<Completion> post(const Transfer& transfer, Stream /*stream*/, Watch& watch) override {
    return messenger_.post(transfer, watch.timeout());
  }

 private:
  Segment segment_;
  ShmTransport transport_;
  Collectives collectives_{transport_};
  Messenger messenger_;
};

void on_one_mapping(int size, const std::function<void(GroupCoordinator&)>& body) {
  std::vector<int> all(size);
  std::iota(all.begin(), all.end(), 0);
  std::vector<std::optional<Segment>> segments(size);
  std::barrier mapped(size);
  on_ranks(size, [&](GroupCoordinator& world) {
    Group& group = Access::cpu_group_of(world);
    const Roster roster(all, world.rank());
    group.perform({.kind = OpKind::form_group}, ample,
                  [&](Watch& watch) { segments[world.rank()].emplace(roster, watch); });
    mapped.arrive_and_wait();
    group.backend = std::make_unique<OneMappingBackend>(roster, *segments[0], group.team());
    body(world);
  });
}

TEST(SharedMemory, CarriesEveryOperationInlineAndInChunks) {
  for (const int size : {2, 3}) {
    on_one_mapping(size, [size](GroupCoordinator& world) {
      for (const std::size_t bytes :
           {0UL, 8UL, 1000UL, shm_inline_bytes(size) + 4, 2 * shm_chunk_bytes(size) + 4}) {
        check_every_kind(world, bytes / 4);
      }
    });
  }
}

TEST(SharedMemory, APairSwapsPiecesWhileEitherRankFallsAsleep) {
  on_one_mapping(2, [](GroupCoordinator& world) {
    std::mt19937 random(5);
    for (int call = 0; call < 60; ++call) {
      constexpr std::array kinds = {Kind::all_reduce, Kind::all_gather, Kind::reduce_scatter,
                                    Kind::all_to_all, Kind::broadcast};
      const Kind kind = kinds[random() % kinds.size()];
      const std::size_t count = random() % 4 == 0 ? 8 : 8192 + random() % 40'000;
      if (call % 7 == world.rank()) std::this_thread::sleep_for(Milliseconds(1));
      check_call(world, {.kind = kind, .count = count, .root = call % 2, .key = call});
    }
  });
}

TEST(SharedMemory, RoundsOfSeveralStepsMakeEverySlotVisible) {
  on_one_mapping(shm_round_radix + 2, [](GroupCoordinator& world) {
    for (int call = 0; call < 20; ++call) {
      if (call == world.rank()) std::this_thread::sleep_for(Milliseconds(2));
      check_call(world, {.kind = call % 2 == 0 ? Kind::all_reduce : Kind::all_gather,
                         .count = 1 + 300UL * call,
                         .key = call});
    }
  });
}

TEST(SharedMemory, PipesCarryBurstsOfAnySizeInEitherDirectionAndInBoth) {
  on_one_mapping(2, [](GroupCoordinator& world) {
    std::mt19937 random(6);
    const int peer = 1 - world.rank();
    for (int message = 0; message < 400; ++message) {
      const std::size_t count = random() % (std::size_t{1} << random() % 17);
      const auto sender = static_cast<int>(random() % 3);  // 2 stands for both
      std::vector<int> sent(count);
      std::vector<int> expected(count);
      std::vector<int> received(count);
      std::iota(sent.begin(), sent.end(), 2 * message + world.rank());
      std::iota(expected.begin(), expected.end(), 2 * message + peer);
      if (sender == world.rank()) {
        world.send(sent, peer);
        continue;
      }
      sender == peer ? world.recv(received, peer)
                     : world.exchange({Transfer::send(sent, peer), Transfer::recv(received, peer)});
      EXPECT_TRUE(received == expected) << message;
    }
  });
}

TEST(SharedMemory, ReusesItsSlotsWhileRanksRunAheadAndSleep) {
  on_one_mapping(3, [](GroupCoordinator& world) {
    for (int call = 0; call < 150; ++call) {
      if (call % 25 == world.rank()) std::this_thread::sleep_for(Milliseconds(2));
      check_call(world, {.kind = Kind::all_reduce, .count = 1 + call % 40UL, .in_place = true, .key = call});
    }
  });
}

TEST(SharedMemory, PipesWrapAroundAndHoldBackTheirWriter) {
  on_one_mapping(2, [](GroupCoordinator& world) {
    for (int message = 0; message < 200; ++message) {
      const std::vector expected(message % 3 == 0 ? 2 : message * 50, message);
      if (world.rank() == 0) {
        world.send(expected, 1);
        continue;
      }
      if (message % 50 == 0) std::this_thread::sleep_for(Milliseconds(5));
      std::vector<int> received(expected.size());
      world.recv(received, 0);
      EXPECT_TRUE(received == expected) << message;
    }
  });
}

TEST(SharedMemory, TransfersProgressInTheBackgroundDuringCollectives) {
  on_one_mapping(3, [](GroupCoordinator& world) {
    std::deque<soak::CheckedCall> transfers;
    for (int tag = 0; tag < 8; ++tag) {
      const soak::Call call{
          .kind = Kind::isend_irecv, .count = 1UL << (10 + tag), .root = 1 + tag % 2, .key = tag};
      transfers.emplace_back(call, world.rank(), world.size()).start(world, {});
      check_call(world, {.kind = Kind::all_gather, .count = 100, .key = tag});
    }
    for (; !transfers.empty(); transfers.pop_back()) {
      transfers.back().finish();
      EXPECT_EQ(transfers.back().check(), "");
    }
  });
}

TEST(SharedMemory, AbortFromAnotherThreadLetsGoOfAllBuffers) {
  for (const Kind kind : {Kind::all_reduce, Kind::all_to_all, Kind::exchange, Kind::isend_irecv}) {
    on_one_mapping(3, [kind](GroupCoordinator& world) {
      std::jthread aborter;
      const Error error = error_from([&] {
        for (int call = 0;; ++call) {
          if (call == 2 && world.rank() == 1) aborter = std::jthread([&] { world.abort(); });
          check_call(world, {.kind = kind, .count = 100'000, .root = 1, .key = call});
        }
      });
      expect_error(error, ErrorCode::aborted, "called abort()", {1});
    });
  }
}

}  // namespace
}  // namespace collectives::detail
