// The store's rules, with simulated clients and a simulated clock.
#include <random>

#include "bootstrap/store/state.h"
#include "fuzz/mutate.h"
#include "fuzz/store_script.h"
#include "unit/bootstrap/support.h"

namespace collectives::detail {
namespace {

using namespace std::chrono_literals;
using namespace std::string_literals;

std::string hello(std::string_view ticket = "") { return make_hello_frame(ticket, "token"); }

class Simulation {
 public:
  explicit Simulation(const StoreLimits& limits = {}, JobGuard guard = {})
      : state("token", "ticket", limits, std::move(guard)) {}

  ClientId connect() { return state.connect(now_); }
  ClientId greet(const std::string& greeting = hello()) {
    const ClientId client = connect();
    send(client, greeting);
    return client;
  }
  void send(ClientId client, std::string_view bytes) {
    last_.erase(client);
    state.receive(client, bytes, now_);
    pass(0ms);
  }
  ClientId rendezvous(const Claim& claim, Milliseconds wait = 100s, std::string_view key = "key") {
    const ClientId client = greet();
    send(client, make_rendezvous_frame(key, wait.count(), claim));
    return client;
  }
  void pass(Milliseconds time) {
    state.advance(now_ += time);
    for (auto& action : state.take_actions()) {
      state.reply_sent(action.client, now_);
      last_[action.client] = std::move(action);
    }
  }
  bool make_room(bool descriptors_are_short) {
    const bool made = state.make_room(now_, descriptors_are_short);
    pass(0ms);
    return made;
  }
  /// Makes the claim, and has the store take its connection away.
  void park(const Claim& claim, Milliseconds wait = 100s) {
    const ClientId client = rendezvous(claim, wait);
    EXPECT_TRUE(make_room(true));
    EXPECT_TRUE(closed(client));
    EXPECT_EQ(reply(client), make_frame(Reply::later));
  }

  bool closed(ClientId client) { return last_[client].close; }
  StoreState::Frame frame(ClientId client) { return last_[client].send; }
  std::string reply(ClientId client) { return frame(client) ? *frame(client) : "no reply"; }
  Error failure(ClientId client) {
    const std::string bytes = reply(client);
    WireReader reader(bytes);
    reader.get<FrameSize>();
    EXPECT_EQ(reader.get<Reply>(), Reply::failed);
    return read_failure(reader);
  }
  void read_replies() { last_.clear(); }

  StoreState state;

 private:
  TimePoint now_;
  std::map<ClientId, StoreState::Action> last_;
};

TEST(StoreState, ARequestMayComeOneByteAtATime) {
  Simulation store;
  const ClientId client = store.connect();
  for (const char byte : hello() + make_frame(Request::set, "key"s, "value"s) +
                             make_frame(Request::get, "key"s, std::int64_t{0})) {
    store.send(client, {&byte, 1});
  }
  EXPECT_EQ(store.reply(client), make_frame(Reply::ok, "value"s));
}

TEST(StoreState, DropsWhatBreaksTheProtocol) {
  Simulation store;
  const std::string set = make_frame(Request::set, "key"s, "value"s);
  EXPECT_TRUE(store.closed(store.greet(set))) << "a request before the token";
  EXPECT_TRUE(store.closed(store.greet(encode(FrameSize{max_overhead_bytes + 1})))) << "a long greeting";
  for (const std::string& bad :
       {hello(), set + set, make_frame(Request::set), make_frame(Request{99}, "key"s),
        make_frame(Request::set, ~std::uint64_t{0}), encode(FrameSize{0}), encode(FrameSize{1U << 30U})}) {
    const ClientId client = store.greet();
    store.send(client, bad);
    EXPECT_TRUE(store.closed(client)) << testing::PrintToString(bad);
  }
  EXPECT_EQ(store.state.held_bytes(), 0U);
}

TEST(StoreState, NamesBothProtocolVersions) {
  Simulation store;
  expect_error(store.failure(store.greet(make_frame(Request::hello, store_magic, 77U))),
               ErrorCode::contract_violation, "version 5 and this process version 77");
}

TEST(StoreState, DropsStalledAndIdleConnections) {
  Simulation store;
  const ClientId silent = store.connect();
  const ClientId idle = store.greet();
  const ClientId halfway = store.greet();
  store.send(halfway, make_frame(Request::erase, "key"s).substr(0, 9));
  store.pass(stall_limit - 1ms);
  for (const ClientId client : {silent, idle, halfway}) EXPECT_FALSE(store.closed(client));
  store.pass(1ms);
  for (const ClientId client : {silent, idle, halfway}) EXPECT_TRUE(store.closed(client));
}

TEST(StoreState, LimitsConnections) {
  Simulation store({.connections = 2, .unauthenticated = 2});
  const ClientId oldest = store.connect();
  const ClientId newer = store.connect();
  store.pass(handshake_grace - 1ms);
  EXPECT_FALSE(store.make_room(false)) << "they may be ranks on a slow machine";
  store.pass(1ms);
  EXPECT_TRUE(store.make_room(false));
  const ClientId first = store.greet();
  EXPECT_TRUE(store.closed(oldest));
  EXPECT_FALSE(store.closed(newer));
  EXPECT_FALSE(store.closed(store.greet()));
  expect_error(store.failure(store.greet()), ErrorCode::unavailable, "limit of 2 connections");
  store.state.disconnect(first);
  EXPECT_FALSE(store.closed(store.greet()));
}

TEST(StoreState, LimitsKeysAndValues) {
  Simulation store({.key_bytes = 4, .value_bytes = 8});
  const ClientId client = store.greet();
  store.send(client, make_frame(Request::set, "12345"s, ""s));
  expect_error(store.failure(client), ErrorCode::invalid_argument, "key of 5 bytes");
  store.send(client, make_frame(Request::set, "1234"s, "123456789"s));
  expect_error(store.failure(client), ErrorCode::invalid_argument, "value of 9 bytes");
  store.send(client, make_frame(Request::set, "1234"s, "12345678"s));
  EXPECT_EQ(store.reply(client), make_frame(Reply::ok));
}

TEST(StoreState, AFullStoreRefusesWithoutBufferingAndCanBeEmptied) {
  Simulation store({.total_bytes = 100'000});
  const ClientId client = store.greet();
  store.send(client, make_frame(Request::set, "a"s, std::string(60'000, 'a')));
  const std::size_t held = store.state.held_bytes();
  const std::string second = make_frame(Request::set, "b"s, std::string(60'000, 'b'));
  store.send(client, second.substr(0, 30'000));
  EXPECT_EQ(store.state.held_bytes(), held);
  store.send(client, second.substr(30'000));
  expect_error(store.failure(client), ErrorCode::invalid_argument, "limit of 100000 bytes");

  store.send(client, make_frame(Request::erase, "a"s));
  EXPECT_EQ(store.state.held_bytes(), 0U);
  store.send(client, second);
  EXPECT_EQ(store.reply(client), make_frame(Reply::ok));
}

TEST(StoreState, ARendezvousSharesOneReplyAndLeavesNothingBehind) {
  Simulation store;
  const ClientId one = store.rendezvous({.rank = 1, .size = 2, .payload = "one"});
  EXPECT_EQ(store.frame(one), nullptr);
  const ClientId zero = store.rendezvous({.rank = 0, .size = 2, .payload = "zero"});
  EXPECT_EQ(store.frame(zero), store.frame(one));
  EXPECT_THAT(store.reply(zero), testing::EndsWith(encode(std::vector{"zero"s, "one"s})));
  store.read_replies();
  EXPECT_EQ(store.state.held_bytes(), 0U);
  EXPECT_EQ(store.frame(store.rendezvous({.rank = 0, .size = 2})), nullptr);
}

TEST(StoreState, TheFirstDeadlineFailsEveryoneAndNamesTheMissing) {
  Simulation store;
  const ClientId patient = store.rendezvous({.rank = 2, .size = 4});
  const ClientId hasty = store.rendezvous({.rank = 0, .size = 4}, 1s);
  store.state.disconnect(store.rendezvous({.rank = 3, .size = 4}));
  store.pass(1s);
  for (const ClientId client : {patient, hasty}) {
    expect_error(store.failure(client), ErrorCode::timeout, "ranks 1, 3 did not arrive", {1, 3});
  }
}

TEST(StoreState, StragglersHearOfTwoClaimsToOneRank) {
  Simulation store;
  const ClientId first = store.rendezvous({.rank = 1, .size = 4, .pid = 11, .host_name = "a"});
  store.rendezvous({.rank = 1, .size = 4, .pid = 22, .host_name = "b"});
  store.pass(straggler_grace - 1ms);
  const ClientId straggler = store.rendezvous({.rank = 0, .size = 4});
  store.pass(straggler_grace);
  for (const ClientId client : {first, straggler}) {
    expect_error(store.failure(client), ErrorCode::contract_violation,
                 "2 processes claim rank 1: pid 11 on a, pid 22 on b", {1});
  }
}

TEST(StoreState, ADisputeEndsWhenOneClaimantLeaves) {
  Simulation store;
  const ClientId old = store.rendezvous({.rank = 1, .size = 2});
  const ClientId restarted = store.rendezvous({.rank = 1, .size = 2, .payload = "restarted"});
  store.state.disconnect(old);
  store.pass(2 * straggler_grace);
  store.rendezvous({.rank = 0, .size = 2});
  EXPECT_THAT(store.reply(restarted), testing::EndsWith("restarted"));
}

TEST(StoreState, AParkedClaimCountsAndItsAnswerWaitsForIt) {
  Simulation store;
  const Claim parked{.rank = 1, .size = 2, .payload = "one", .id = 7};
  store.park(parked);
  store.park(parked);
  const std::string answer = store.reply(store.rendezvous({.rank = 0, .size = 2, .payload = "zero"}));
  EXPECT_THAT(answer, testing::EndsWith(encode(std::vector{"zero"s, "one"s})));
  EXPECT_TRUE(store.state.busy());
  EXPECT_EQ(store.reply(store.rendezvous(parked)), answer);
  store.read_replies();
  EXPECT_EQ(store.state.held_bytes(), 0U);
  EXPECT_FALSE(store.state.busy());
}

TEST(StoreState, AParkedClaimLapsesWhenItsClientStaysAway) {
  Simulation store;
  store.park({.rank = 1, .size = 3, .id = 1});
  store.pass(stall_limit);
  const Claim hasty{.rank = 0, .size = 3, .id = 2};
  store.park(hasty, 1s);
  store.pass(1s);
  expect_error(store.failure(store.rendezvous(hasty, 0s)), ErrorCode::timeout, "ranks 1, 2 did not", {1, 2});
}

TEST(StoreState, ReturningClaimsDoNotProlongADispute) {
  Simulation store;
  const ClientId first = store.rendezvous({.rank = 1, .size = 4});
  const Claim second{.rank = 1, .size = 4, .id = 2};
  store.park(second);
  store.pass(straggler_grace - 1ms);
  store.park(second);
  store.pass(1ms);
  for (const ClientId client : {first, store.rendezvous(second)}) {
    expect_error(store.failure(client), ErrorCode::contract_violation, "2 processes claim rank 1", {1});
  }
}

TEST(StoreState, KeepsANewConnectionForItsFirstRequest) {
  Simulation store;
  const ClientId client = store.greet();
  EXPECT_FALSE(store.make_room(true));
  store.send(client, make_frame(Request::erase, "key"s));
  EXPECT_TRUE(store.make_room(true));
  EXPECT_TRUE(store.closed(client));
}

/// Process 100 hosts the store, which holds rendezvous open for a second.
class GuardedStore : public testing::Test, public Simulation {
 protected:
  GuardedStore() : Simulation({}, JobGuard("key", 100, TimePoint() + 1s)) {}

  ClientId claim(int rank, int process, std::string_view key = "key") {
    return rendezvous({.rank = rank,
                       .size = 2,
                       .pid = process,
                       .host_name = "a",
                       .process = static_cast<std::uint64_t>(process)},
                      100s, key);
  }
  bool has_met(ClientId client) {
    return reply(client).substr(sizeof(FrameSize)).starts_with(encode(Reply::ok));
  }
  /// Returns the client of rank 1, which is process 101.
  ClientId form_world() {
    claim(0, 100);
    const ClientId guest = claim(1, 101);
    pass(1s);
    EXPECT_TRUE(has_met(guest));
    return guest;
  }
};

TEST_F(GuardedStore, HearsEveryClaimThatWasWaitingForIt) {
  const std::vector clients{claim(0, 100), claim(1, 201), claim(1, 101)};
  pass(1s);
  for (const ClientId client : clients) {
    expect_error(failure(client), ErrorCode::contract_violation, "claim rank 1: pid 201 on a, pid 101", {1});
  }
}

TEST_F(GuardedStore, EndsAFullRendezvousThatARivalHasLeft) {
  const ClientId host = claim(0, 100);
  claim(1, 101);
  state.disconnect(claim(1, 201));
  pass(1s);
  EXPECT_TRUE(has_met(host));
}

TEST_F(GuardedStore, DoesNotHoldUpTheHostsOwnThreads) {
  claim(0, 100);
  EXPECT_TRUE(has_met(claim(1, 100)));
}

TEST_F(GuardedStore, RefusesAnotherJob) {
  form_world();
  pass(10 * stall_limit);
  for (const char* key : {"key", "key of another name"}) {
    expect_error(failure(claim(0, 200, key)), ErrorCode::unavailable, "another job", {0});
  }
  expect_error(failure(claim(1, 201)), ErrorCode::contract_violation, "claim rank 1: pid 101 on a", {1});
}

TEST_F(GuardedStore, NamesTheHolderInALargeJobAtTheDeadline) {
  constexpr int size = most_watched_ranks + 1;
  std::vector<ClientId> clients;
  clients.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    clients.push_back(rendezvous(
        {.rank = rank, .size = size, .pid = 100 + rank, .process = static_cast<std::uint64_t>(100 + rank)}));
  }
  pass(1s);
  for (const ClientId client : clients) state.disconnect(client);
  const ClientId second = rendezvous({.rank = 1, .size = size, .process = 900}, 1s);
  EXPECT_EQ(frame(second), nullptr) << "it may be a replacement";
  pass(1s);
  expect_error(failure(second), ErrorCode::contract_violation, "claim rank 1: pid 101", {1});
}

TEST_F(GuardedStore, LetsItsOwnJobMeetAgainInAnyOrderAndWithReplacements) {
  form_world();
  claim(1, 101);
  EXPECT_TRUE(has_met(claim(0, 100))) << "the same ranks";
  claim(0, 101);
  EXPECT_TRUE(has_met(claim(1, 100))) << "other ranks";
  claim(0, 100);
  const ClientId replacement = claim(1, 102);
  EXPECT_TRUE(has_met(replacement)) << "a newcomer that the host waits for";
  state.disconnect(replacement);
  claim(1, 103);
  EXPECT_TRUE(has_met(claim(0, 100))) << "a newcomer whose predecessor is gone";
}

TEST(StoreState, BlamesTheMinoritySizeEvenIfItCameFirst) {
  Simulation store;
  const ClientId odd = store.rendezvous({.rank = 0, .size = 2, .pid = 7, .host_name = "a"});
  store.rendezvous({.rank = 2, .size = 3});
  store.rendezvous({.rank = 1, .size = 3});
  expect_error(store.failure(odd), ErrorCode::contract_violation,
               "rank 0 (pid 7 on a): size 2\n  ranks 1, 2: size 3", {0});
}

TEST(StoreState, BlamesTheMinorityVersionAndNobodyInATie) {
  Simulation store;
  store.rendezvous({.rank = 0, .size = 3, .library_version = "1.0"});
  store.rendezvous({.rank = 1, .size = 3, .library_version = "2.0"});
  expect_error(store.failure(store.rendezvous({.rank = 2, .size = 3, .library_version = "1.0"})),
               ErrorCode::contract_violation, "version 2.0", {1});
  store.rendezvous({.rank = 0, .size = 2, .library_version = "1.0"});
  expect_error(store.failure(store.rendezvous({.rank = 1, .size = 2, .library_version = "2.0"})),
               ErrorCode::contract_violation, "library version", {});
}

TEST(StoreState, RefusesImpossibleClaims) {
  Simulation store;
  for (const auto& [rank, size] : {std::pair{-1, 2}, {2, 2}, {0, 0}, {0, 1 << 30}}) {
    expect_error(store.failure(store.rendezvous({.rank = rank, .size = size})), ErrorCode::invalid_argument,
                 "cannot meet");
  }
}

TEST(StoreState, ATicketIsGoodForOneWorld) {
  Simulation store;
  expect_error(store.failure(store.greet(hello("other"))), ErrorCode::unavailable, "another world");
  EXPECT_FALSE(store.closed(store.greet(hello("ticket"))));
  store.rendezvous({.rank = 0, .size = 1});
  expect_error(store.failure(store.greet(hello("ticket"))), ErrorCode::unavailable, "another world");
}

TEST(StoreState, IsBusyOnlyForRequestsThatCannotStartAgainElsewhere) {
  Simulation store;
  store.connect();
  store.greet();
  store.rendezvous({.rank = 0, .size = 2}, 100s, std::string(join_prefix) + "next");
  EXPECT_FALSE(store.state.busy());
  store.rendezvous({.rank = 0, .size = 2});
  EXPECT_TRUE(store.state.busy());
}

TEST(StoreState, KeepsItsInvariantsOnMutatedScripts) {
  const std::vector<std::string> seeds = seed_store_scripts();
  for (const std::string& seed : seeds) EXPECT_GE(run_store_script(seed).requests, 2U);
  std::mt19937 random(2024);
  std::uint64_t refusals = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string script = seeds[random() % seeds.size()];
    script += seeds[random() % seeds.size()];
    script = mutate(script, random);
    ASSERT_NO_THROW(refusals += run_store_script(script).refusals) << "trial " << trial;
  }
  EXPECT_GT(refusals, 1000U);
}

}  // namespace
}  // namespace collectives::detail
