// The store over real sockets.
#include <poll.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "base/text.h"
#include "bootstrap/store/client.h"
#include "bootstrap/store/protocol.h"
#include "bootstrap/store/server.h"
#include "unit/bootstrap/support.h"

namespace collectives::detail {
namespace {

using namespace std::string_literals;
using Scope = StoreServerOptions::Scope;

std::string valid_hello() {
  return make_frame(Request::hello, store_magic, store_protocol_version, ""s, "token"s);
}

std::string read_frame(const Fd& socket) {
  const std::string size = read_exactly(socket.get(), sizeof(FrameSize), in_ample_time());
  return size + read_exactly(socket.get(), WireReader(size).get<FrameSize>(), in_ample_time());
}

bool is_dropped(const Fd& socket) {
  return error_from([&] { read_frame(socket); }).code() == ErrorCode::peer_lost;
}

class DescriptorLimit {
 public:
  explicit DescriptorLimit(rlim_t limit) {
    ::getrlimit(RLIMIT_NOFILE, &previous_);
    const rlimit changed{.rlim_cur = limit, .rlim_max = previous_.rlim_max};
    applied_ = ::setrlimit(RLIMIT_NOFILE, &changed) == 0;
  }
  DescriptorLimit(const DescriptorLimit&) = delete;
  DescriptorLimit& operator=(const DescriptorLimit&) = delete;
  ~DescriptorLimit() { ::setrlimit(RLIMIT_NOFILE, &previous_); }

  bool applied() const { return applied_; }

 private:
  rlimit previous_{};
  bool applied_ = false;
};

class StoreTest : public testing::Test {
 protected:
  StoreClient client(std::string_view token = "token") const {
    return {{.host = "127.0.0.1", .port = port_.number()}, token, in_ample_time()};
  }
  Fd raw(std::string_view bytes = {}) const {
    Fd socket = connect_tcp("127.0.0.1", port_.number(), in_ample_time());
    write_all(socket.get(), bytes, in_ample_time());
    return socket;
  }
  Fd greeted() const {
    Fd socket = raw(valid_hello());
    read_frame(socket);
    return socket;
  }
  void start() {
    server_ = std::make_unique<StoreServer>(StoreServerOptions{.port = port_.number(), .token = "token"});
  }
  void await_requests(std::uint64_t count) const {
    await([&] { return server_->counters().requests >= count; });
  }
  void SetUp() override { start(); }

  ReservedPort port_;
  std::unique_ptr<StoreServer> server_;
};

TEST_F(StoreTest, SetsGetsAndErases) {
  StoreClient store = client();
  const std::string binary("a\0\xff", 3);
  EXPECT_EQ(store.get("key", Clock::now()), std::nullopt);
  EXPECT_EQ(store.set_if_absent("key", binary, in_ample_time()), binary);
  EXPECT_EQ(store.set_if_absent("key", "loser", in_ample_time()), binary);
  store.set("key", "", in_ample_time());
  EXPECT_EQ(client().get("key", in_ample_time()), "");
  EXPECT_TRUE(store.erase("key", in_ample_time()));
  EXPECT_FALSE(store.erase("key", in_ample_time()));
  const TimePoint deadline = deadline_after(Milliseconds(20));
  EXPECT_EQ(store.get("key", deadline), std::nullopt);
  EXPECT_GE(Clock::now(), deadline);
}

TEST_F(StoreTest, ABlockedGetHoldsUpNoOtherThread) {
  StoreClient store = client();
  auto value = in_background([&] { return store.get("key", deadline_after(no_timeout)); });
  await_requests(2);
  store.set("key", "value", in_ample_time());
  EXPECT_EQ(value.get(), "value");
}

TEST_F(StoreTest, CarriesTheLargestValueAndNoLarger) {
  StoreClient store = client();
  const std::string key(StoreLimits().key_bytes, 'k');
  std::string value(StoreLimits().value_bytes, 'v');
  store.set(key, value, in_ample_time());
  EXPECT_TRUE(store.get(key, in_ample_time()) == value);
  value += 'v';
  expect_error(error_from([&] { store.set(key, value, in_ample_time()); }), ErrorCode::invalid_argument,
               "limit of 16777216");
  EXPECT_TRUE(store.erase(key, in_ample_time()));
}

TEST_F(StoreTest, AClientWaitsForTheServerToComeUp) {
  server_.reset();
  auto value = in_background([&] { return client().set_if_absent("key", "value", in_ample_time()); });
  EXPECT_EQ(value.wait_for(Milliseconds(20)), std::future_status::timeout);
  start();
  EXPECT_EQ(value.get(), "value");
}

TEST_F(StoreTest, ALostStoreStaysUnavailable) {
  StoreClient store = client();
  server_.reset();
  start();
  for (int call = 0; call < 2; ++call) {
    expect_error(error_from([&] { store.get("key", in_ample_time()); }), ErrorCode::unavailable, "is lost");
  }
}

TEST_F(StoreTest, AWrongTokenIsRefusedWithoutRetrying) {
  for (const char* token : {"", "tokem", "token "}) {
    expect_error(error_from([&] { client(token); }), ErrorCode::invalid_argument, "COLLECTIVES_TOKEN");
  }
  EXPECT_EQ(server_->counters().connections, 3U);
}

TEST_F(StoreTest, ServesIPv6AndUnixSockets) {
  const std::string name = "collectives-test-" + random_hex(8);
  const StoreServer local({.scope = Scope::local_socket, .local_socket = name});
  EXPECT_EQ(StoreClient({.local_socket = name}, "", in_ample_time()).set_if_absent("a", "b", in_ample_time()),
            "b");

  const StoreServer dual({.scope = Scope::all_interfaces});
  EXPECT_EQ(StoreClient({.host = "127.0.0.2", .port = dual.port()}, "", in_ample_time()).server_address(),
            "127.0.0.2");
  try {
    listen_tcp("::1", 0);
  } catch (const Error&) {
    GTEST_SKIP() << "this machine has no IPv6 loopback";
  }
  EXPECT_EQ(StoreClient({.host = "::1", .port = dual.port()}, "", in_ample_time()).own_address(), "::1");
  EXPECT_EQ(StoreClient({.host = "::1", .port = port_.number()}, "token", in_ample_time()).own_address(),
            "::1");
}

TEST_F(StoreTest, ALoopbackStoreListensOnNoOtherAddress) {
  expect_error(error_from([&] { connect_tcp("127.0.0.2", port_.number(), in_ample_time()); }),
               ErrorCode::peer_lost, "refused");
}

TEST_F(StoreTest, GoesOnAmongProbesAndIdleConnections) {
  StoreClient early = client();
  EXPECT_TRUE(is_dropped(raw("GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")));
  const Fd halfway = greeted();
  write_all(halfway.get(), make_frame(Request::set, "key"s, "value"s).substr(0, 10), in_ample_time());
  std::vector<Fd> idle;
  for (std::size_t count = 0; count < StoreLimits().strangers + 20; ++count) idle.push_back(raw());
  EXPECT_TRUE(is_dropped(idle.front()));
  early.set("key", "early", in_ample_time());
  EXPECT_EQ(client().get("key", in_ample_time()), "early");
}

TEST_F(StoreTest, AClientThatDoesNotReadHoldsUpNobody) {
  StoreClient store = client();
  store.set("large", std::string(StoreLimits().value_bytes, 'v'), in_ample_time());
  const Fd deaf = greeted();
  write_all(deaf.get(), make_frame(Request::get, "large"s, std::int64_t{0}), in_ample_time());
  await_requests(4);
  EXPECT_TRUE(store.erase("large", in_ample_time()));
}

TEST_F(StoreTest, AcceptsAgainAfterRunningOutOfDescriptors) {
  // UBSan needs a descriptor the first time it checks a type, so these paths are taken beforehand.
  StoreClient store = client();
  store.get("key", Clock::now());
  error_from([] { throw_errno("warm up", EMFILE); });

  const Fd late(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in server = loopback_endpoint(port_.number());
  {
    const DescriptorLimit limit(1);
    ASSERT_TRUE(limit.applied());
    ASSERT_EQ(::connect(late.get(), reinterpret_cast<const sockaddr*>(&server), sizeof server), 0);
    write_all(late.get(), valid_hello(), in_ample_time());
    EXPECT_FALSE(wait_ready(late.get(), POLLIN, deadline_after(Milliseconds(50))));
    EXPECT_EQ(store.get("key", Clock::now()), std::nullopt);
  }
  EXPECT_EQ(read_frame(late), make_frame(Reply::ok, store_magic));
}

TEST_F(StoreTest, ClosingFinishesAMeetingInProgress) {
  StoreClient first = client();
  StoreClient second = client();
  auto meeting = in_background([&] { return first.meet("key", 0, 2, "a", in_ample_time()); });
  await_requests(3);
  auto closed = in_background([&] { server_.reset(); });
  await([&] {
    try {
      return !raw();
    } catch (const Error&) {
      return true;
    }
  });
  EXPECT_THAT(second.meet("key", 1, 2, "b", in_ample_time()).payloads, ElementsAre("a", "b"));
  EXPECT_THAT(meeting.get().payloads, ElementsAre("a", "b"));
  closed.get();
}

TEST_F(StoreTest, ClosingGivesUpOnAnEndlessWait) {
  auto error =
      in_background([&] { return error_from([&] { client().get("key", deadline_after(no_timeout)); }); });
  await_requests(2);
  server_.reset();
  expect_error(error.get(), ErrorCode::unavailable, "is lost");
}

TEST_F(StoreTest, AForkedChildKeepsNoSocketOpen) {
  const Fd connection = greeted();
  std::array<int, 2> ends{};
  ASSERT_EQ(::pipe(ends.data()), 0);
  const Fd child_waits(ends[0]);
  Fd release_child(ends[1]);
  const pid_t child = ::fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    release_child = {};
    server_.reset();
    ::_exit(wait_ready(child_waits.get(), POLLIN, deadline_after(2 * ample)) ? 0 : 1);
  }
  EXPECT_EQ(client().set_if_absent("key", "value", in_ample_time()), "value");
  server_.reset();
  EXPECT_TRUE(is_dropped(connection));
  release_child = {};
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(StoreTest, TrafficGrowsLinearlyUpTo1024Clients) {
  const DescriptorLimit limit(2200);
  if (!limit.applied()) GTEST_SKIP() << "the hard limit on descriptors is below 2200";
  std::uint64_t bytes_per_client = 0;
  for (const int size : {16, 128, 1024}) {
    const StoreCounters before = server_->counters();
    std::vector<Fd> clients;
    std::vector<std::string> payloads;
    for (int rank = 0; rank < size; ++rank) {
      clients.push_back(greeted());
      payloads.push_back(encode(rank));
      const Claim claim{.rank = rank, .size = size, .payload = payloads.back()};
      write_all(clients.back().get(), make_meet_frame("key", ample.count(), claim), in_ample_time());
    }
    const std::string expected = encode(payloads);
    for (const Fd& socket : clients) ASSERT_TRUE(read_frame(socket).ends_with(expected));
    const StoreCounters after = server_->counters();
    EXPECT_EQ(after.requests - before.requests, 2U * size);
    const std::uint64_t bytes = after.bytes_received - before.bytes_received;
    if (bytes_per_client == 0) bytes_per_client = bytes / size;
    EXPECT_EQ(bytes, bytes_per_client * size);
  }
}

}  // namespace
}  // namespace collectives::detail
