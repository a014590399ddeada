// Joining a world, with threads as ranks.
#include "bootstrap/join.h"

#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>

#include "base/text.h"
#include "base/wire.h"
#include "bootstrap/launcher_env.h"
#include "bootstrap/store/server.h"
#include "bootstrap/torch_store.h"
#include "unit/bootstrap/support.h"

namespace collectives::detail {
namespace {

JoinOptions options(Milliseconds timeout = ample, const std::string& token = "token") {
  JoinOptions made;
  made.config.timeout = timeout;
  made.config.token = token;
  return made;
}

class MemoryStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    values_[key] = value;
    changed_.notify_all();
  }
  std::optional<std::string> get(const std::string& key, Milliseconds timeout) override {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, timeout, [&] { return values_.contains(key); })) return std::nullopt;
    ++reads;
    return values_[key];
  }
  std::string published() { return get("collectives/store/", ample).value_or(""); }

  std::atomic<int> reads = 0;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> values_;
};

/// Speaks TCPStore's protocol to a fixed number of clients.
class MockTorchStore {
 public:
  explicit MockTorchStore(int clients) : thread_([this, clients] { serve_all(clients); }) {}
  std::uint16_t port() const { return local_port(listener_.get()); }

 private:
  void serve_all(int clients) {
    std::vector<std::jthread> threads;
    while (std::ssize(threads) < clients && wait_ready(listener_.get(), POLLIN, in_ample_time())) {
      threads.emplace_back([this, socket = accept_connection(listener_.get())] {
        EXPECT_EQ(error_from([&] { serve(socket.get()); }).code(), ErrorCode::peer_lost);
      });
    }
  }

  void serve(int socket) {
    const auto read = [&](std::size_t bytes) { return read_exactly(socket, bytes, in_ample_time()); };
    const auto number = [&] { return WireReader(read(8)).get<std::uint64_t>(); };
    const auto key = [&] {
      std::string path = read(number());
      EXPECT_TRUE(path.starts_with('/'));
      return path;
    };
    const auto write = [&](const auto& value) { write_all(socket, encode(value), in_ample_time()); };
    ASSERT_EQ(read(5), std::string("\x00\xCE\xF7\x85\x3C", 5));
    while (true) {
      const char opcode = read(1).front();
      if (opcode == 1) {
        const std::string path = key();
        values_.set(path, read(number()));
      } else if (opcode == 3) {
        write(values_.get(key(), {}).value_or("missing"));
      } else if (opcode == 5 || opcode == 6) {
        ASSERT_EQ(number(), 1U);
        const std::string path = key();
        bool exists = values_.get(path, {}).has_value();
        while (opcode == 6 && !exists && !wait_ready(socket, POLLIN, Clock::now())) {
          exists = values_.get(path, Milliseconds(1)).has_value();
        }
        if (opcode == 5 || exists) write(static_cast<char>(exists ? 0 : 1));
      } else {
        ASSERT_EQ(opcode, 12);
        write(char{1});
      }
    }
  }

  MemoryStore values_;
  Fd listener_ = listen_tcp("127.0.0.1", 0);
  std::jthread thread_;
};

void expect_one_world(const std::vector<Admission>& world) {
  for (std::size_t rank = 0; rank < world.size(); ++rank) {
    const Admission& own = world[rank];
    EXPECT_EQ(own.rank, static_cast<int>(rank));
    EXPECT_EQ(own.secret, world[0].secret);
    ASSERT_EQ(own.members.size(), world.size());
    for (const Admission& other : world) {
      const Member& member = other.members[rank];
      EXPECT_EQ(member.pid, ::getpid());
      EXPECT_THAT(member.addresses, ElementsAre("127.0.0.1"));
      EXPECT_EQ(local_address(own.tcp_listener.get()), "127.0.0.1");
      EXPECT_EQ(member.port, local_port(own.tcp_listener.get()));
      EXPECT_TRUE(peer_is_same_user(connect_local(member.local_socket, in_ample_time()).get()));
      EXPECT_TRUE(accept_connection(own.local_listener.get()));
    }
  }
}

TEST(Join, AWorldOfOneNeedsNoStore) {
  const Admission world = join_launch({}, options());
  EXPECT_EQ(world.members.size(), 1U);
  EXPECT_FALSE(world.job->store.client || world.job->store.server || world.tcp_listener || world.crowded);
  EXPECT_NE(world.secret, join_launch({}, options()).secret);
}

TEST(Join, ABadInterfaceIsAnErrorEvenInAWorldOfOne) {
  JoinOptions bad = options();
  bad.config.interface_name = "nonesuch0";
  const Error error = error_from([&] { join_launch({}, bad); });
  expect_error(error, ErrorCode::invalid_argument, "COLLECTIVES_SOCKET_IFNAME is \"nonesuch0\"");
  EXPECT_THAT(error.what(), testing::ContainsRegex(" lo(,|$)"));
}

TEST(Join, RanksLearnHostsAndNotesInTwoRequestsEach) {
  const ReservedPort port;
  const auto world = on_threads(4, [&](int rank) {
    JoinOptions own = options();
    own.config.host_id = rank % 2 == 0 ? "z" : "a";
    own.note = std::to_string(rank);
    return join_at(rank, 4, port.address(), own);
  });
  expect_one_world(world);
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_EQ(world[3].members[rank].host, rank % 2);
    EXPECT_EQ(world[3].members[rank].note, std::to_string(rank));
    EXPECT_EQ(world[rank].local_rank, rank / 2);
    EXPECT_EQ(world[rank].job->store.server != nullptr, rank == 0);
  }
  // Each greets, looks for a running job and meets the others. Rank 0 posts the directory.
  EXPECT_EQ(world[0].job->store.server->counters().requests, 4U * 3 + 1);
}

TEST(Join, WorldsFollowEachOtherAtOneAddress) {
  const ReservedPort port;
  const auto secrets = on_threads(3, [&](int rank) {
    std::set<std::string> seen;
    for (int world = 0; world < 20; ++world) seen.insert(join_at(rank, 3, port.address(), options()).secret);
    return seen;
  });
  EXPECT_EQ(secrets[0].size(), 20U);
  EXPECT_THAT(secrets, testing::Each(secrets[0]));
}

TEST(Join, NamedWorldsStartAtOnceAtOneAddress) {
  const ReservedPort port;
  const auto ranks = on_threads(4, [&](int index) {
    JoinOptions own = options();
    own.name = index < 2 ? "first" : "second";
    return join_at(index % 2, 2, port.address(), own);
  });
  EXPECT_EQ(ranks[0].secret, ranks[1].secret);
  EXPECT_EQ(ranks[2].secret, ranks[3].secret);
  EXPECT_NE(ranks[0].secret, ranks[2].secret);
}

TEST(Join, ARestartedJobSeesNothingOfTheLastOneInALiveStore) {
  const StoreServer server({.secret = "token"});
  const auto join = [&](int rank) {
    return join_launch({.rank = rank,
                        .size = 2,
                        .local_rank = 5,
                        .store_host = StoreHost::launcher,
                        .store = {.host = "localhost", .port = server.port()}},
                       options());
  };
  const std::string old_secret = on_threads(2, join)[0].secret;
  const auto world = on_threads(2, join);
  expect_one_world(world);
  EXPECT_NE(world[0].secret, old_secret);
  EXPECT_EQ(world[1].local_rank, 5);
}

TEST(Join, OverAUnixSocket) {
  const StoreAddress store{.local_socket = "collectives-test-" + random_hex(8)};
  expect_one_world(on_threads(3, [&](int rank) {
    return join_launch({.rank = rank, .size = 3, .one_host = true, .store = store}, options());
  }));
}

TEST(Join, NamesRankZeroWhenItNeverComes) {
  const ReservedPort port;
  MemoryStore outer;
  const JoinOptions hasty = options(Milliseconds(30));
  expect_error(error_from([&] { join_at(1, 2, port.address(), hasty); }), ErrorCode::timeout, port.address(),
               {0});
  expect_error(error_from([&] { join_through(1, 2, outer, hasty); }), ErrorCode::timeout, "rank 0", {0});
}

TEST(Join, AllNameTheMissingRankWhenTheHostGivesUpFirst) {
  const ReservedPort port;
  const auto errors = on_threads(2, [&](int rank) {
    return error_from(
        [&] { join_at(rank, 3, port.address(), options(rank == 0 ? Milliseconds(1500) : ample)); });
  });
  for (const Error& error : errors) expect_error(error, ErrorCode::timeout, "rank 2 did not arrive", {2});
}

TEST(Join, AllNameTwoThatClaimRankZero) {
  const ReservedPort port;
  const auto errors =
      on_threads(2, [&](int) { return error_from([&] { join_at(0, 2, port.address(), options()); }); });
  for (const Error& error : errors) {
    expect_error(error, ErrorCode::contract_violation, fmt::format("claim rank 0: pid {}", ::getpid()), {0});
  }
}

TEST(Join, APortHeldByAnotherProgramIsAClearError) {
  const Fd other = listen_tcp("127.0.0.1", 0);
  auto web_server = in_background([&] {
    wait_ready(other.get(), POLLIN, in_ample_time());
    write_all(accept_connection(other.get()).get(), "HTTP/1.1 400 Bad Request\r\n\r\n", in_ample_time());
  });
  const std::string address = fmt::format("127.0.0.1:{}", local_port(other.get()));
  expect_error(error_from([&] { join_at(0, 2, address, options(Milliseconds(0))); }), ErrorCode::unavailable,
               "another program is using", {0});
  web_server.wait();
}

TEST(Join, ThroughAStoreSkipsAddressesThatAreUsedDeadOrUnreadable) {
  MemoryStore outer;
  const auto join_with_rank_zero_late = [&] {
    const int reads = outer.reads;
    auto world = on_threads(2, [&](int rank) {
      if (rank == 0) await([&] { return outer.reads > reads; });
      return join_through(rank, 2, outer, options());
    });
    expect_one_world(world);
    return world;
  };
  outer.set("collectives/store/", "nonsense");
  auto first = join_with_rank_zero_late();
  EXPECT_NE(join_with_rank_zero_late()[0].secret, first[0].secret);

  const ReservedPort dead;
  outer.set("collectives/store/", fmt::format("collectives-2 ticket network {}", dead.number()));
  join_with_rank_zero_late();
}

TEST(Join, ThroughAStoreKeepsTheUsersTokenOutOfIt) {
  MemoryStore outer;
  auto host = in_background([&] { return join_through(0, 2, outer, options(ample, "hunter2")); });
  EXPECT_THAT(outer.published(), testing::Not(HasSubstr("hunter2")));
  expect_error(error_from([&] { join_through(1, 2, outer, options()); }), ErrorCode::invalid_argument,
               "COLLECTIVES_TOKEN");
  const Admission other = join_through(1, 2, outer, options(ample, "hunter2"));
  EXPECT_EQ(other.secret, host.get().secret);
}

TEST(Join, BothSidesLearnThatTheirSecretsDiffer) {
  const ReservedPort port;
  const auto errors = on_threads(2, [&](int rank) {
    return error_from([&] {
      join_at(rank, 2, port.address(), rank == 0 ? options(Milliseconds(1500)) : options(ample, "other"));
    });
  });
  expect_error(errors[0], ErrorCode::timeout, "secrets differ. Set COLLECTIVES_TOKEN", {1});
  expect_error(errors[1], ErrorCode::invalid_argument, "secrets differ. Set COLLECTIVES_TOKEN");
}

TEST(Join, ThroughAStoreNoticesASecondRankZero) {
  class Contested final : public Store {
    void set(const std::string&, const std::string&) override {}
    std::optional<std::string> get(const std::string&, Milliseconds) override {
      return "the other's address";
    }
  } outer;
  expect_error(error_from([&] { join_through(0, 2, outer, options(Milliseconds(10))); }),
               ErrorCode::contract_violation, "another process claims rank 0", {0});
}

TEST(Join, ThroughTorchrunsStoreTwice) {
  const MockTorchStore torch(6);
  for (int attempt = 0; attempt < 2; ++attempt) {
    expect_one_world(on_threads(3, [&](int rank) {
      return join_launch({.rank = rank,
                          .size = 3,
                          .one_host = true,
                          .store_host = StoreHost::torchrun,
                          .store = {.host = "localhost", .port = torch.port()}},
                         options());
    }));
  }
}

TEST(TorchStore, StaysInStepAfterACancelledWait) {
  const MockTorchStore torch(1);
  TorchStore store("127.0.0.1", torch.port(), in_ample_time());
  EXPECT_EQ(store.get("key", Milliseconds(5)), std::nullopt);
  store.set("key", "value");
  // With no time to wait, the cancellation crosses the answer.
  for (int read = 0; read < 20; ++read) EXPECT_EQ(store.get("key", Milliseconds(0)), "value");
}

}  // namespace
}  // namespace collectives::detail
