#include "net/connection.h"

#include <gmock/gmock.h>
#include <poll.h>
#include <sys/socket.h>

#include <future>
#include <random>

#include "base/errors.h"
#include "base/wire.h"
#include "net/connector.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

using Role = Connection::Role;
using ::testing::HasSubstr;

TimePoint soon() { return deadline_after(std::chrono::seconds(20)); }

/// Two ends of a TLS connection, and the wire between them.
struct Wire {
  explicit Wire(std::string_view server_secret = "secret")
      : client(make_end(to_client), TlsKey("secret"), Role::client),
        server(make_end(to_server), TlsKey(server_secret), Role::server) {}

  static Fd make_end(Fd& other) {
    std::array<int, 2> ends{};
    EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    other = Fd(ends[1]);
    return Fd(ends[0]);
  }
  static std::string take(const Fd& socket) {
    std::string bytes(100'000, '\0');
    bytes.resize(read_some(socket.get(), bytes));
    return bytes;
  }
  void relay() {
    for (const auto& [from, to] : {std::pair(&to_client, &to_server), std::pair(&to_server, &to_client)}) {
      const std::string bytes = take(*from);
      write_some(to->get(), bytes);
      seen += bytes;
    }
  }
  void shake_hands() {
    for (int round = 0; round < 3; ++round) {
      const bool client_is_done = client.handshake();
      relay();
      if (server.handshake() && client_is_done) return;
      relay();
    }
    FAIL() << "the handshake does not end";
  }

  Fd to_client;
  Fd to_server;
  Connection client;
  Connection server;
  std::string seen;
};

TEST(Tls, ShowsNeitherTheSecretNorTheData) {
  Wire wire;
  wire.shake_hands();
  write_all(wire.client, "gradients", soon());
  wire.relay();
  EXPECT_EQ(read_exactly(wire.server, 9, soon()), "gradients");
  EXPECT_THAT(wire.seen, ::testing::Not(::testing::AnyOf(HasSubstr("gradients"), HasSubstr("secret"))));
}

TEST(Tls, TellsBothEndsThatTheSecretsDiffer) {
  Wire wire("another");
  EXPECT_FALSE(wire.client.handshake());
  for (Connection* end : {&wire.server, &wire.client}) {
    wire.relay();
    EXPECT_THAT([&] { end->handshake(); }, ::testing::ThrowsMessage<Error>(HasSubstr("another secret")));
  }
}

TEST(Tls, RefusesAChangedOrRepeatedRecord) {
  for (const bool repeats : {false, true}) {
    Wire wire;
    wire.shake_hands();
    write_all(wire.client, "gradients", soon());
    std::string record = Wire::take(wire.to_client);
    if (repeats) record += record;
    if (!repeats) record[8] = static_cast<char>(record[8] ^ 1);
    write_some(wire.to_server.get(), record);
    EXPECT_THAT([&] { read_exactly(wire.server, repeats ? 18 : 9, soon()); },
                ::testing::ThrowsMessage<Error>(HasSubstr("TLS failed")));
  }
}

/// Ranks 0 and 1 of a world, each with a connector.
struct Connectors : ::testing::Test {
  struct End {
    Fd tcp = listen_tcp("127.0.0.1", 0);
    std::string name = "collectives-test-" + std::to_string(std::random_device()());
    Fd local = listen_local(name);
    EventLoop loop;
    std::optional<Connector> connector;
    std::promise<Connection> outcome;
    std::atomic<int> outcomes{0};

    ~End() { loop.stop(); }
  };

  void start(const std::vector<std::string>& addresses = {"127.0.0.1"}) {
    for (const int rank : {0, 1}) {
      End& end = ends[rank];
      end.connector.emplace(
          end.loop, Connector::Setup{.rank = rank,
                                     .size = 2,
                                     .secret = "secret",
                                     .tcp_listener = end.tcp.get(),
                                     .local_listener = end.local.get(),
                                     .locate =
                                         [this, addresses](int peer, Connector::Purpose) {
                                           return Connector::Endpoint{
                                               addresses, local_port(ends[peer].tcp.get()), local_name};
                                         },
                                     .on_connected =
                                         [&end](int, Connector::Purpose, Connection connection) {
                                           if (++end.outcomes == 1)
                                             end.outcome.set_value(std::move(connection));
                                         },
                                     .on_failed =
                                         [&end](int, Connector::Purpose, const std::string& why) {
                                           if (++end.outcomes == 1)
                                             end.outcome.set_exception(
                                                 std::make_exception_ptr(std::runtime_error(why)));
                                         }});
      end.loop.start(Milliseconds(20), [&end] { end.connector->tick(); });
    }
  }
  void connect(int rank) { ends[rank].connector->connect(1 - rank, Connector::Purpose::data); }
  void expect_one_connection() {
    Connection lower = ends[0].outcome.get_future().get();
    Connection higher = ends[1].outcome.get_future().get();
    write_all(higher, "hello", soon());
    EXPECT_EQ(read_exactly(lower, 5, soon()), "hello");
    EXPECT_EQ(ends[0].outcomes + ends[1].outcomes, 2);
  }

  /// If set, the Unix socket that both call.
  std::string local_name;
  std::array<End, 2> ends;
};

TEST_F(Connectors, GiveOneConnectionWhenBothCallAndAnAddressRefuses) {
  start({"127.0.0.2", "127.0.0.1"});
  connect(0);
  connect(1);
  expect_one_connection();
}

TEST_F(Connectors, NameEveryAddressThatFailed) {
  start({"127.0.0.2", "127.0.0.3"});
  connect(0);
  EXPECT_THAT([&] { ends[0].outcome.get_future().get(); },
              ::testing::ThrowsMessage<std::runtime_error>(
                  ::testing::ContainsRegex("127.0.0.2:.*refused; 127.0.0.3:")));
}

TEST_F(Connectors, AdmitNoStrangerAndAreNotKeptFromTheirPeer) {
  start();
  const std::uint16_t port = local_port(ends[0].tcp.get());
  std::mt19937 random(1);
  Wire model;
  model.client.handshake();
  const std::string hello = Wire::take(model.to_client);
  for (int caller = 0; caller < 200; ++caller) {
    std::string bytes = caller % 2 == 0 ? hello : encode(1, 0, 1, std::array<char, 32>{});
    if (caller > 1) bytes[random() % bytes.size()] = static_cast<char>(random());
    const Fd socket =
        caller % 2 == 0 ? connect_tcp("127.0.0.1", port, soon()) : connect_local(ends[0].name, soon());
    write_some(socket.get(), bytes);
  }
  Connection impostor(connect_tcp("127.0.0.1", port, soon()), TlsKey("guess"), Role::client);
  EXPECT_THROW(shake_hands(impostor, soon()), Error);
  std::vector<Fd> silent(100);
  for (Fd& socket : silent) socket = connect_tcp("127.0.0.1", port, soon());
  EXPECT_EQ(ends[0].outcomes, 0);
  connect(1);
  expect_one_connection();
}

TEST_F(Connectors, RefuseAListenerWithoutTheSecretOnAUnixSocket) {
  const std::string name = ends[1].name + "-squatted";
  const Fd squatter = listen_local(name);
  local_name = name;
  start();
  connect(0);
  ASSERT_TRUE(wait_ready(squatter.get(), POLLIN, soon()));
  const Fd caller = accept_connection(squatter.get());
  write_some(caller.get(), std::string(32, 'r'));
  EXPECT_THAT([&] { ends[0].outcome.get_future().get(); },
              ::testing::ThrowsMessage<std::runtime_error>(::testing::HasSubstr("without the job's secret")));
}

}  // namespace
}  // namespace collectives::detail
