#include "net/connector.h"

#include <poll.h>

#include <system_error>

#include "base/text.h"
#include "base/wire.h"
#include "net/address.h"
#include "net/socket.h"
#include "net/tcp_health.h"

namespace collectives::detail {
namespace {

/// A rank greets as soon as it has connected, so only strangers come near this.
constexpr auto longest_silence = std::chrono::seconds(60);
/// Callers that have yet to prove the secret. More wait in the listener's queue, where they cost no
/// descriptor.
constexpr std::size_t most_strangers = 32;
/// How long one of those keeps its place while others wait.
constexpr Milliseconds stranger_tenure{250};
/// How long an address has to itself before the next is tried beside it.
constexpr Milliseconds head_start{300};
/// How long addresses that fail are tried again, unless all refuse. The peer may get through from its side.
constexpr auto retry_time = std::chrono::seconds(4);

/// A lower rank that listens chooses by answering. One that calls says this after the answer.
constexpr std::string_view chosen = "c";

bool is_shortage(int error_number) { return error_number == EMFILE || error_number == ENFILE; }

/// Reads no further than `bytes`: what follows belongs to the connection's new owner.
bool read_up_to(Connection& connection, std::string& inbox, std::size_t bytes) {
  const std::size_t had = inbox.size();
  inbox.resize(bytes);
  inbox.resize(had + connection.read(std::as_writable_bytes(std::span(inbox)).subspan(had)));
  return inbox.size() == bytes;
}

/// A new socket always has room for these few bytes.
void say(Connection& connection, std::string_view bytes) { write_all(connection, bytes, Clock::now()); }

}  // namespace

Connector::Connector(EventLoop& loop, Setup setup)
    : loop_(loop),
      setup_(std::move(setup)),
      listeners_{Listener{setup_.tcp_listener, false}, Listener{setup_.local_listener, true}} {
  for (Listener& listener : listeners_) {
    if (listener.socket >= 0)
      listener.watcher.emplace(loop, listener.socket).once_readable([&] { accept(listener); });
  }
}

const TlsKey& Connector::key() { return key_ ? *key_ : key_.emplace(setup_.secret); }

// Whoever takes over a dead rank's socket name learns a caller's proof that is good for that name alone.
Connector::Proof Connector::proof(std::string_view role, int listener, bool is_local) const {
  if (!is_local) return {};  // TLS has proved the secret
  return std::bit_cast<Proof>(derive_key(setup_.secret, fmt::format("{} at rank {}", role, listener)));
}

void Connector::connect(int peer, Purpose purpose) {
  loop_.post([this, pair = Pair(peer, purpose)] {
    if (connected_.contains(pair) || requests_.contains(pair)) return;
    requests_.emplace(pair, Request{setup_.locate(pair.first, pair.second)});
    advance(pair);
  });
}

void Connector::check_descriptors() const {
  if (const int number = lasting_shortage_) throw_errno("connect to another rank", number);
}

void Connector::accept(Listener& listener) {
  while (wait_ready(listener.socket, POLLIN, {})) {
    const auto strangers = std::ranges::count_if(attempts_, [](const Attempt& other) { return !other.pair; });
    listener.is_blocked =
        std::cmp_greater_equal(strangers, most_strangers) && !drop_oldest_stranger(stranger_tenure);
    if (listener.is_blocked) return;
    try {
      Fd socket = accept_connection(listener.socket);
      if (!socket) break;
      attempts_.push_back(
          {.stage = Attempt::Stage::handshake,
           .is_local = listener.is_local,
           .connection = listener.is_local ? Connection(std::move(socket))
                                           : Connection(std::move(socket), key(), Connection::Role::server)});
    } catch (const Error&) {
      if (drop_oldest_stranger(stranger_tenure)) continue;
      if (strangers == 0) shortage_ = EMFILE;
      listener.is_blocked = true;
      return;
    }
    const int socket = attempts_.back().connection.fd();
    step(std::prev(attempts_.end()));
    if (Attempt* last = attempts_.empty() ? nullptr : &attempts_.back();
        last != nullptr && !last->pair && last->connection.fd() == socket) {
      // A rank's first message has been answered by now. A silent caller has spent its tenure in the
      // listener's queue, so a queue full of those drains at once.
      last->started -= !listener.is_local          ? time_since_last_send(socket)
                       : peer_is_same_user(socket) ? Milliseconds(0)
                                                   : stranger_tenure;
    }
    break;  // so that a flood of callers cannot starve the loop
  }
  listener.watcher->once_readable([this, &listener] { accept(listener); });
}

bool Connector::drop_oldest_stranger(Milliseconds older_than) {
  const auto oldest = std::ranges::min_element(attempts_, {}, [](const Attempt& attempt) {
    return attempt.pair ? TimePoint::max() : attempt.started;
  });
  if (oldest == attempts_.end() || oldest->pair || Clock::now() < oldest->started + older_than) return false;
  attempts_.erase(oldest);
  return true;
}

void Connector::advance(const Pair& pair) {
  const auto found = requests_.find(pair);
  if (found == requests_.end()) return;
  Request& request = found->second;
  const std::size_t addresses = request.endpoint.local_socket.empty() ? request.endpoint.addresses.size() : 1;
  while (true) {
    bool is_trying = false;
    for (const Attempt& attempt : attempts_) {
      if (attempt.pair != pair) continue;
      // The peer is at the other end of this one. On a busy machine it may take long, and others would too.
      if (attempt.stage == Attempt::Stage::answer) return;
      is_trying = true;
    }
    const bool has_had_head_start = Clock::now() >= request.last_dial + head_start;
    if (is_trying && (request.next_address == addresses || !has_had_head_start)) return;
    if (request.next_address == addresses) {
      if (request.refusals == addresses || Clock::now() >= request.started + retry_time) break;
      if (!has_had_head_start) return;
      request.next_address = request.refusals = 0;
      request.problems.clear();
    }
    if (!dial(pair, request)) return;
  }
  const std::string problems = std::move(request.problems);
  requests_.erase(found);
  setup_.on_failed(pair.first, pair.second, problems);
}

/// Returns false if the next tick must try the same address.
bool Connector::dial(const Pair& pair, Request& request) {
  const Endpoint& endpoint = request.endpoint;
  const bool is_local = !endpoint.local_socket.empty();
  auto [socket, error_number] =
      is_local ? start_connecting_locally(endpoint.local_socket)
               : start_connecting(endpoint.addresses[request.next_address], endpoint.port);
  if (is_shortage(error_number)) shortage_ = error_number;
  if (is_shortage(error_number) || error_number == EAGAIN) return false;
  const std::size_t address = request.next_address++;
  request.last_dial = Clock::now();
  if (error_number != 0) {
    note_problem(request, address, error_number, {});
    return true;
  }
  attempts_.push_back({.stage = Attempt::Stage::connecting,
                       .is_local = is_local,
                       .pair = pair,
                       .address = address,
                       .socket = std::move(socket)});
  const auto attempt = std::prev(attempts_.end());
  attempt->watcher.emplace(loop_, attempt->socket.get()).once_writable([this, attempt] { step(attempt); });
  return true;
}

void Connector::step(AttemptRef attempt) {
  try {
    if (attempt->stage == Attempt::Stage::connecting) {
      if (const int number = connecting_error(attempt->socket.get())) return fail(attempt, number, {});
      attempt->connection = attempt->is_local
                                ? Connection(std::move(attempt->socket))
                                : Connection(std::move(attempt->socket), key(), Connection::Role::client);
      attempt->stage = Attempt::Stage::handshake;
    }
    if (!converse(*attempt)) {
      if (!attempt->watcher) attempt->watcher.emplace(loop_, attempt->connection.fd());
      return attempt->watcher->once_readable([this, attempt] { step(attempt); });
    }
  } catch (const Error& error) {
    // Something else listens there, unless it merely hung up: a rank does that when it has too many callers.
    return fail(attempt, error.code() == ErrorCode::peer_lost ? ECONNRESET : ECONNREFUSED, error.what());
  }
  const Pair pair = *attempt->pair;
  attempt->watcher.reset();
  Connection connection = std::move(attempt->connection);
  std::erase_if(attempts_, [&](const Attempt& other) { return other.pair == pair; });
  requests_.erase(pair);
  connected_.insert(pair);
  setup_.on_connected(pair.first, pair.second, std::move(connection));
}

bool Connector::converse(Attempt& attempt) {
  using Stage = Attempt::Stage;
  Connection& connection = attempt.connection;
  if (attempt.stage == Stage::handshake) {
    if (!connection.handshake()) return false;
    attempt.stage = attempt.address ? Stage::answer : Stage::greeting;
    if (attempt.address) {
      const auto [peer, purpose] = *attempt.pair;
      say(connection, encode(Greeting{setup_.rank, peer, purpose, proof("caller", peer, attempt.is_local)}));
    }
  }
  if (attempt.stage == Stage::greeting) {
    if (!read_up_to(connection, attempt.inbox, sizeof(Greeting))) return false;
    const auto greeting = WireReader(std::exchange(attempt.inbox, {})).get<Greeting>();
    if (greeting.to != setup_.rank || greeting.from < 0 || greeting.from >= setup_.size ||
        greeting.from == setup_.rank || greeting.purpose > Purpose::lifeline ||
        !same_secret(encode(greeting.proof), encode(proof("caller", setup_.rank, attempt.is_local))) ||
        connected_.contains({greeting.from, greeting.purpose})) {
      throw Error(ErrorCode::system, "the caller is not wanted");
    }
    attempt.pair = {greeting.from, greeting.purpose};
    attempt.stage = Stage::answer;
    say(connection, encode(proof("listener", setup_.rank, attempt.is_local)));
    if (setup_.rank < greeting.from) return true;
  }
  if (!attempt.address) return read_up_to(connection, attempt.inbox, chosen.size());
  const int peer = attempt.pair->first;
  if (!read_up_to(connection, attempt.inbox, sizeof(Proof))) return false;
  if (!same_secret(attempt.inbox, encode(proof("listener", peer, attempt.is_local))))
    throw Error(ErrorCode::system, "a process without the job's secret listens there");
  if (setup_.rank < peer) say(connection, chosen);
  return true;
}

void Connector::fail(AttemptRef attempt, int error_number, std::string_view why) {
  const std::optional<Pair> pair = attempt->pair;
  const auto request = pair ? requests_.find(*pair) : requests_.end();
  if (request != requests_.end() && attempt->address) {
    note_problem(request->second, *attempt->address, error_number, why);
    // A rank that dropped a slow caller for others was there a moment ago.
    if (error_number == ECONNRESET && Clock::now() >= attempt->started + stranger_tenure) {
      request->second.started = Clock::now();
    }
  }
  attempts_.erase(attempt);
  if (pair) advance(*pair);
}

void Connector::note_problem(Request& request, std::size_t address, int error_number, std::string_view why) {
  const Endpoint& endpoint = request.endpoint;
  if (error_number == ECONNREFUSED) ++request.refusals;
  request.problems +=
      fmt::format("{}{}: {}", request.problems.empty() ? "" : "; ",
                  endpoint.local_socket.empty() ? format_endpoint(endpoint.addresses[address], endpoint.port)
                                                : "@" + endpoint.local_socket,
                  why.empty() ? std::generic_category().message(error_number) : std::string(why));
}

void Connector::tick() {
  shortage_ = 0;
  while (drop_oldest_stranger(longest_silence)) {
  }
  for (Listener& listener : listeners_) {
    if (std::exchange(listener.is_blocked, false)) accept(listener);
  }
  for (auto next = requests_.begin(); next != requests_.end();) advance(Pair(next++->first));
  short_ticks_ = shortage_ == 0 ? 0 : short_ticks_ + 1;
  lasting_shortage_ = short_ticks_ > 2 ? shortage_ : 0;
}

std::vector<int> Connector::unanswered() const {
  std::vector<int> peers;
  for (const auto& [pair, request] : requests_) {
    const auto is_answered = [&, &wanted = pair](const Attempt& attempt) {
      return attempt.pair == wanted && attempt.connection && !loses_packets(attempt.connection.fd());
    };
    if (pair.second != Purpose::lifeline && Clock::now() >= request.started + head_start &&
        std::ranges::none_of(attempts_, is_answered))
      peers.push_back(pair.first);
  }
  return peers;
}

}  // namespace collectives::detail
