#include "fuzz/store_script.h"

#include <array>
#include <set>
#include <stdexcept>

#include "bootstrap/store/state.h"

namespace collectives::detail {
namespace {

enum class Step : std::uint8_t { send_raw, send_framed, connect, greet, disconnect, wait, run_short };
constexpr unsigned step_kinds = 7;
constexpr unsigned slots = 8;

/// Small enough for short scripts to reach.
constexpr StoreLimits limits{
    .key_bytes = 16, .value_bytes = 4096, .total_bytes = 2048, .connections = 6, .unauthenticated = 3};
constexpr std::string_view scripted_secret = "secret";

void require(bool condition, const char* invariant) {
  if (!condition) throw std::logic_error(invariant);
}

std::string scripted_hello() { return make_hello_frame({}, scripted_secret); }

std::string step(Step kind, unsigned slot, std::string_view bytes = {}) {
  return encode(static_cast<std::uint8_t>(static_cast<unsigned>(kind) * slots + slot),
                static_cast<std::uint8_t>(bytes.size()))
      .append(bytes);
}

std::string request(unsigned slot, std::string_view frame) {
  return step(Step::send_framed, slot, frame.substr(sizeof(FrameSize)));
}

class Player {
 public:
  void play(Step kind, unsigned slot, std::string_view bytes) {
    ClientId& client = clients_.at(slot);
    switch (kind) {
      case Step::send_raw:
        state_.receive(client, bytes, now_);
        break;
      case Step::send_framed:
        state_.receive(client, encode(static_cast<FrameSize>(bytes.size())).append(bytes), now_);
        break;
      case Step::connect:
      case Step::greet:
        hang_up(client);
        if (!state_.make_room(now_, false)) break;
        client = state_.connect(now_);
        open_.insert(client);
        if (kind == Step::greet) state_.receive(client, scripted_hello(), now_);
        break;
      case Step::disconnect:
        hang_up(client);
        break;
      case Step::run_short:
        state_.make_room(now_, true);
        break;
      case Step::wait:
        now_ += std::chrono::seconds(1U << slot);
        break;
    }
    state_.advance(now_);
    check();
  }

  StoreCounters finish() {
    for (const ClientId client : clients_) hang_up(client);
    if (state_.expects_clients_back()) state_.advance(now_ += stall_limit);
    require(!state_.busy() && !state_.next_due() && !state_.expects_clients_back(),
            "nothing is awaited once all clients have left");
    play(Step::greet, 0, {});
    require(open_.contains(clients_[0]), "a new client is still admitted");
    return state_.counters();
  }

 private:
  void hang_up(ClientId client) {
    state_.disconnect(client);
    open_.erase(client);
  }

  void check() {
    for (const StoreState::Action& action : state_.take_actions()) {
      require(open_.contains(action.client), "only open connections are acted on");
      if (action.close) open_.erase(action.client);
      if (!action.send) continue;
      WireReader reader(*action.send);
      require(reader.get<FrameSize>() + sizeof(FrameSize) == action.send->size(), "replies are whole frames");
      require(reader.get<Reply>() <= Reply::later, "replies are of a known kind");
      state_.reply_sent(action.client, now_);
    }
    const std::size_t small_request = sizeof(FrameSize) + max_overhead_bytes + limits.key_bytes;
    require(state_.held_bytes() <= limits.total_bytes + open_.size() * small_request, "memory is bounded");
    require(open_.size() <= limits.connections + limits.unauthenticated, "connections are bounded");
    require(state_.next_due().value_or(TimePoint::max()) > now_, "nothing stays overdue");
  }

  StoreState state_{scripted_secret, "ticket", limits};
  std::array<ClientId, slots> clients_{};
  std::set<ClientId> open_;
  TimePoint now_;
};

}  // namespace

StoreCounters run_store_script(std::string_view script) {
  Player player;
  while (script.size() >= 2) {
    const auto choice = static_cast<unsigned char>(script[0]);
    const std::string_view bytes = script.substr(2, static_cast<unsigned char>(script[1]));
    player.play(static_cast<Step>(choice / slots % step_kinds), choice % slots, bytes);
    script.remove_prefix(2 + bytes.size());
  }
  return player.finish();
}

std::vector<std::string> seed_store_scripts() {
  const std::string key = "key";
  const std::int64_t wait = 5000;
  const std::string greetings = step(Step::greet, 0) + step(Step::greet, 1) + step(Step::greet, 2);
  const auto rendezvous = [&](unsigned slot, int rank, int size) {
    return request(slot, make_rendezvous_frame(
                             key, wait, {.rank = rank, .size = size, .payload = "payload", .id = slot}));
  };
  std::string filling = greetings;
  for (char name = 'a'; name < 'g'; ++name) {
    filling += request(0, make_frame(Request::set, std::string(1, name), std::string(200, name)));
  }
  return {
      greetings + request(0, make_frame(Request::get, std::string(application_prefix) + key, wait)) +
          request(1, make_frame(Request::applications, application_prefix)) +
          request(2, make_frame(Request::is_watched, application_prefix)) +
          request(2, make_frame(Request::redirect, key, 3, std::vector{0, 2})),
      greetings + request(0, make_frame(Request::get, key, wait)) +
          request(1, make_frame(Request::set, key, key)) +
          request(2, make_frame(Request::compare_and_set, key, key, std::vector{key})) +
          request(2, make_frame(Request::erase, key)),
      greetings + rendezvous(0, 0, 3) + rendezvous(1, 1, 3) + rendezvous(2, 2, 3),
      greetings + rendezvous(0, 0, 4) + rendezvous(1, 0, 4) + rendezvous(2, 2, 5) +
          step(Step::disconnect, 1) + step(Step::wait, 3),
      step(Step::connect, 0) + step(Step::send_raw, 0, scripted_hello()) +
          step(Step::send_raw, 0, encode(FrameSize{3000})) + step(Step::wait, 6),
      greetings + rendezvous(0, 0, 3) + rendezvous(1, 1, 3) + step(Step::run_short, 0) +
          step(Step::run_short, 0) + step(Step::greet, 0) + rendezvous(0, 0, 3) + rendezvous(2, 2, 3) +
          step(Step::greet, 1) + rendezvous(1, 1, 3),
      filling,
  };
}

}  // namespace collectives::detail
