// The store over real sockets.
#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "base/text.h"
#include "bootstrap/store/client.h"
#include "bootstrap/store/protocol.h"
#include "bootstrap/store/server.h"
#include "bootstrap/store/state.h"
#include "fuzz/mutate.h"
#include "net/connection.h"
#include "unit/bootstrap/forward.h"
#include "unit/bootstrap/support.h"

namespace collectives::detail {
namespace {

using namespace std::string_literals;
using Scope = StoreServerOptions::Scope;

std::string valid_hello() { return make_hello_frame("", "token"); }

std::string read_frame(Connection& connection) {
  const std::string size = read_exactly(connection, sizeof(FrameSize), in_ample_time());
  return size + read_exactly(connection, WireReader(size).get<FrameSize>(), in_ample_time());
}

/// Whatever comes first, such as a TLS alert, is passed over.
bool is_dropped(int socket) {
  return error_from([&] { read_exactly(socket, 1U << 20U, in_ample_time()); }).code() == ErrorCode::peer_lost;
}

/// The first message of a TLS client.
std::string client_hello(std::string_view secret) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) throw_errno("make sockets");
  const Fd listening(ends[0]);
  Connection(Fd(ends[1]), TlsKey(secret), Connection::Role::client).handshake();
  std::string bytes(4096, '\0');
  bytes.resize(read_some(listening.get(), bytes));
  return bytes;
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
  Connection greeted(Fd socket) const {
    Connection connection(std::move(socket), key_, Connection::Role::client);
    shake_hands(connection, in_ample_time());
    write_all(connection, valid_hello(), in_ample_time());
    EXPECT_THAT(read_frame(connection), HasSubstr(encode(Reply::ok, store_magic)));
    return connection;
  }
  void start() {
    server_ = std::make_unique<StoreServer>(
        StoreServerOptions{.port = port_.number(), .secret = "token", .logger = {LogLevel::off}});
  }
  void await_requests(std::uint64_t count) const {
    await([&] { return server_->counters().requests >= count; });
  }
  void SetUp() override { start(); }

  TlsKey key_{"token"};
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
  expect_error(error_from([&] { StoreClient({.local_socket = name}, "another job's", in_ample_time()); }),
               ErrorCode::invalid_argument, "secrets differ");

  const StoreServer dual({.scope = Scope::all_interfaces, .secret = "token"});
  EXPECT_EQ(
      StoreClient({.host = "127.0.0.2", .port = dual.port()}, "token", in_ample_time()).server_address(),
      "127.0.0.2");
  try {
    listen_tcp("::1", 0);
  } catch (const Error&) {
    GTEST_SKIP() << "this machine has no IPv6 loopback";
  }
  EXPECT_EQ(StoreClient({.host = "::1", .port = dual.port()}, "token", in_ample_time()).own_address(), "::1");
  EXPECT_EQ(StoreClient({.host = "::1", .port = port_.number()}, "token", in_ample_time()).own_address(),
            "::1");
}

TEST_F(StoreTest, ALoopbackStoreListensOnNoOtherAddress) {
  expect_error(error_from([&] { connect_tcp("127.0.0.2", port_.number(), in_ample_time()); }),
               ErrorCode::peer_lost, "refused");
}

TEST_F(StoreTest, NeedsASecretOnATcpPort) {
  expect_error(error_from([] { const StoreServer open({}); }), ErrorCode::invalid_argument, "needs a secret");
}

TEST_F(StoreTest, ShowsNeitherItsSecretNorItsDataOnTheWire) {
  const Fd tap = listen_tcp("127.0.0.1", 0);
  auto traffic = in_background([&] { return forward_one_connection(tap, "127.0.0.1", port_.number()); });
  EXPECT_EQ(StoreClient({.host = "127.0.0.1", .port = local_port(tap.get())}, "token", in_ample_time())
                .set_if_absent("the key", "the value", in_ample_time()),
            "the value");
  const std::string seen = traffic.get();
  EXPECT_GT(seen.size(), 300U);
  for (const std::string& text : {"token"s, "the key"s, "the value"s, encode(store_magic)}) {
    EXPECT_EQ(seen.find(text), std::string::npos) << text;
  }
}

TEST_F(StoreTest, GarbageWrongSecretsAndSilenceNeitherJoinNorStopARendezvous) {
  StoreClient early = client();
  auto first = in_background([&] { return early.rendezvous("key", 0, 2, "a", in_ample_time()); });
  const std::string claim = make_rendezvous_frame("key", 0, {.rank = 1, .size = 2});
  for (const std::string& bytes :
       {"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"s, valid_hello() + claim}) {
    EXPECT_TRUE(is_dropped(raw(bytes).get()));
  }
  expect_error(error_from([&] { client("wrong"); }), ErrorCode::invalid_argument, "secrets differ");

  const std::string opening = client_hello("token");
  std::mt19937 random(14);
  for (int trial = 0; trial < 200; ++trial) {
    const Fd socket = raw(mutate(opening, random));
    ::shutdown(socket.get(), SHUT_WR);
    ASSERT_TRUE(is_dropped(socket.get())) << "trial " << trial;
  }

  // Each hundred or so would cost a grace period, if the time in the backlog did not count.
  std::vector<Fd> silent;
  silent.reserve(650);
  for (int count = 0; count < 650; ++count) silent.push_back(raw(count % 2 == 0 ? "" : opening.substr(0, 9)));
  const TimePoint start = Clock::now();
  EXPECT_THAT(client().rendezvous("key", 1, 2, "b", in_ample_time()).payloads, ElementsAre("a", "b"));
  EXPECT_LT(Clock::now() - start, 4 * handshake_grace);
  EXPECT_THAT(first.get().payloads, ElementsAre("a", "b"));
  EXPECT_TRUE(is_dropped(silent.front().get()));
}

TEST_F(StoreTest, AClientThatDoesNotReadHoldsUpNobody) {
  StoreClient store = client();
  store.set("large", std::string(StoreLimits().value_bytes, 'v'), in_ample_time());
  Connection deaf = greeted(raw());
  write_all(deaf, make_frame(Request::get, "large"s, std::int64_t{0}), in_ample_time());
  await_requests(4);
  EXPECT_TRUE(store.erase("large", in_ample_time()));
}

TEST_F(StoreTest, AcceptsAgainAfterRunningOutOfDescriptors) {
  // UBSan needs a descriptor the first time it checks a type, so these paths are taken beforehand.
  client().get("key", Clock::now());
  StoreClient store = client();
  error_from([] { throw_errno("warm up", EMFILE); });

  Fd late(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in server = loopback_endpoint(port_.number());
  {
    const DescriptorLimit limit(1);
    ASSERT_TRUE(limit.applied());
    ASSERT_EQ(::connect(late.get(), reinterpret_cast<const sockaddr*>(&server), sizeof server), 0);
    std::this_thread::sleep_for(Milliseconds(50));
    EXPECT_EQ(server_->counters().connections, 2U);
    EXPECT_EQ(store.get("key", Clock::now()), std::nullopt);
  }
  greeted(std::move(late));
}

TEST_F(StoreTest, ClosingFinishesARendezvousInProgress) {
  StoreClient first = client();
  StoreClient second = client();
  auto rendezvous = in_background([&] { return first.rendezvous("key", 0, 2, "a", in_ample_time()); });
  await_requests(3);
  auto closed = in_background([&] { server_.reset(); });
  await([&] {
    try {
      return !raw();
    } catch (const Error&) {
      return true;
    }
  });
  EXPECT_THAT(second.rendezvous("key", 1, 2, "b", in_ample_time()).payloads, ElementsAre("a", "b"));
  EXPECT_THAT(rendezvous.get().payloads, ElementsAre("a", "b"));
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
  const Connection connection = greeted(raw());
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
  EXPECT_TRUE(is_dropped(connection.fd()));
  release_child = {};
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(StoreTest, TrafficGrowsLinearly) {
  std::uint64_t bytes_per_client = 0;
  for (const int size : {16, 256}) {
    const StoreCounters before = server_->counters();
    std::vector<Connection> clients;
    std::vector<std::string> payloads;
    for (int rank = 0; rank < size; ++rank) {
      clients.push_back(greeted(raw()));
      payloads.push_back(encode(rank));
      const Claim claim{.rank = rank, .size = size, .payload = payloads.back()};
      write_all(clients.back(), make_rendezvous_frame("key", ample.count(), claim), in_ample_time());
    }
    const std::string expected = encode(payloads);
    for (Connection& connection : clients) ASSERT_TRUE(read_frame(connection).ends_with(expected));
    const StoreCounters after = server_->counters();
    EXPECT_EQ(after.requests - before.requests, 2U * size);
    const std::uint64_t bytes = after.bytes_received - before.bytes_received;
    if (bytes_per_client == 0) bytes_per_client = bytes / size;
    EXPECT_EQ(bytes, bytes_per_client * size);
  }
}

/// Hosts a store under a hard limit on descriptors, until the key "done" is set. Its exit status is how
/// many descriptors it could open when the store had begun to shed clients.
[[noreturn]] void host_under_limit(std::uint16_t port, rlim_t descriptors) {
  const rlimit limit{.rlim_cur = descriptors, .rlim_max = descriptors};
  if (::setrlimit(RLIMIT_NOFILE, &limit) != 0) ::_exit(0);
  const StoreServer server({.port = port, .secret = "token"});
  StoreClient own({.host = "127.0.0.1", .port = port}, "token", in_ample_time());
  await([&] { return server.counters().deferrals > descriptors; });
  // Only the upper half is counted, since taking the rest could starve a sanitizer's runtime.
  int spare = 0;
  for (rlim_t fd = descriptors / 2; fd < descriptors; ++fd)
    spare += ::fcntl(static_cast<int>(fd), F_GETFD) < 0 ? 1 : 0;
  own.set("full", "", in_ample_time());
  ::_exit(own.get("done", in_ample_time()) ? spare : 0);
}

TEST_F(StoreTest, ServesMoreClientsThanItsProcessHasDescriptors) {
  constexpr int size = 100;
  constexpr int descriptors = 64;
  server_.reset();
  const pid_t host = ::fork();
  ASSERT_GE(host, 0);
  if (host == 0) host_under_limit(port_.number(), descriptors);
  const auto secrets = on_threads(size, [&](int rank) {
    StoreClient store = client();
    if (rank == 0) store.get("full", in_ample_time());
    const Rendezvous met = store.rendezvous("key", rank, size, std::to_string(rank), in_ample_time());
    EXPECT_EQ(met.payloads.at(rank), std::to_string(rank));
    return met.secret + store.set_if_absent("winner", std::to_string(rank), in_ample_time());
  });
  EXPECT_THAT(secrets, testing::Each(secrets[0]));
  try {
    client().set("done", "", in_ample_time());
  } catch (const Error&) {
    // The host may have exited already.
  }
  int status = 0;
  ::waitpid(host, &status, 0);
  EXPECT_GE(WEXITSTATUS(status), descriptors / 2 - 4);
}

}  // namespace
}  // namespace collectives::detail
