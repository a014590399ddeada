// Mutated messages at each parser of bytes from the network. A parser may accept a message or throw Error.
#include <poll.h>

#include "base/text.h"
#include "bootstrap/published_store.h"
#include "bootstrap/store/protocol.h"
#include "bootstrap/torch_store.h"
#include "fuzz/mutate.h"
#include "launch/launch.h"
#include "launch/node_messages.h"
#include "unit/bootstrap/support.h"

namespace collectives::detail {
namespace {

void fuzz(const std::vector<std::string>& seeds, int trials,
          const std::function<void(const std::string&)>& parse) {
  for (const std::string& seed : seeds) parse(seed);
  std::mt19937 random(14);
  int refused = 0;
  for (int trial = 0; trial < trials; ++trial) {
    try {
      parse(mutate(seeds[random() % seeds.size()], random));
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, trials);
}

/// Runs `client` against a server that sends `bytes` whatever it is asked, and then nothing more.
void with_replies(Fd listener, const std::string& bytes, const std::function<void()>& client) {
  [[maybe_unused]] const auto server = in_background([&] {
    wait_ready(listener.get(), POLLIN, in_ample_time());
    Fd socket = accept_connection(std::exchange(listener, Fd()).get());
    write_all(socket.get(), bytes, in_ample_time());
    ::shutdown(socket.get(), SHUT_WR);
    return socket;
  });
  client();
}

TEST(Fuzz, Identities) {
  const Interfaces interfaces("", {{"eth0", "192.0.2.1", 24}, {"eth0", "fd00::1", 64}});
  const Identity local{
      .machine = "a", .network = "a", .cores = "\x03", .addresses = {"fd00::1", "192.0.2.1"}};
  const Identity remote{.machine = "a",
                        .network = "b",
                        .cores = "\x0f",
                        .quotas = {{1, 2000}},
                        .addresses = {"192.0.2.2", "fd00::2"},
                        .knows_best_address = 1,
                        .store_address = "192.0.2.1"};
  fuzz({encode_identity(local), encode_identity(remote)}, 3000, [&](const std::string& bytes) {
    const std::vector ranks{local, decode_identity(bytes), remote};
    number_hosts(ranks);
    is_crowded(ranks, "a");
    for (const int self : {0, 1}) {
      for (const auto& addresses : choose_addresses(ranks, self, interfaces)) ASSERT_FALSE(addresses.empty());
    }
  });
}

TEST(Fuzz, PublishedAddresses) {
  fuzz({PublishedAddress{"ticket", "network", 29500, {"192.0.2.1", "fd00::1"}}.text()}, 3000,
       [](const std::string& text) {
         const PublishedAddress parsed = PublishedAddress::parse(text);
         EXPECT_TRUE(std::ranges::all_of(parsed.addresses, is_numeric_address));
         EXPECT_EQ(PublishedAddress::parse(parsed.text()).port, parsed.port);
       });
}

TEST(Fuzz, LauncherMessages) {
  fuzz({NodeInfo{8, true, "node-a", "192.0.2.1", 7}.pack()}, 3000, [](const std::string& bytes) {
    EXPECT_THAT(NodeInfo::unpack(bytes).ranks, testing::AllOf(testing::Ge(1), testing::Le(most_local_ranks)));
  });
  fuzz({NodeMessage{false, true, {"rank 2 failed", 2}}.frame() + NodeMessage{true}.frame()}, 3000,
       [](std::string received) {
         while (const auto message = NodeMessage::take_from(received)) {
           std::string again = message->frame();
           EXPECT_EQ(NodeMessage::take_from(again).value().cause.text, message->cause.text);
         }
       });
}

TEST(Fuzz, StoreReplies) {
  const std::string replies =
      make_frame(Reply::ok, store_magic, std::uint64_t{1}) +
      make_frame(Reply::ok, std::string("secret"), std::vector<std::string>{"a", "b"}) +
      make_frame(Reply::ok, std::string("value")) + make_frame(Reply::absent) +
      make_failure_frame(Error(ErrorCode::contract_violation, "text", {1}));
  fuzz({replies}, 500, [](const std::string& bytes) {
    const StoreAddress address{.local_socket = "collectives-test-" + random_hex(8)};
    with_replies(listen_local(address.local_socket), bytes, [&] {
      const auto store = StoreClient::connect_once(address, "", in_ample_time());
      EXPECT_EQ(store->rendezvous("key", 0, 2, "a", in_ample_time()).payloads.size(), 2U);
      store->set_if_absent("key", "value", in_ample_time());
      store->get("key", in_ample_time());
      try {
        store->erase("key", in_ample_time());
      } catch (const Error& error) {
        if (error.code() != ErrorCode::contract_violation) throw;
      }
    });
  });
}

TEST(Fuzz, TorchStoreReplies) {
  fuzz({encode(char{0}, char{0}, std::string("value"))}, 300, [](const std::string& bytes) {
    Fd listener = listen_tcp("127.0.0.1", 0);
    const std::uint16_t port = local_port(listener.get());
    with_replies(std::move(listener), bytes, [&] {
      TorchStore store("127.0.0.1", port, in_ample_time());
      store.set("key", "value");
      EXPECT_LT(store.get("key", ample).value_or("").size(), bytes.size());
    });
  });
}

}  // namespace
}  // namespace collectives::detail
