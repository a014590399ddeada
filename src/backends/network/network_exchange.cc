#include "backends/network/network_exchange.h"

#include "base/thread.h"

namespace collectives::detail {
namespace {

/// A few times what waking up costs.
constexpr std::chrono::microseconds slow_gap(60);

}  // namespace

NetworkExchange::NetworkExchange(const TeamLanes& lanes, Team& team)
    : lanes_(lanes), traffic_(team.traffic()), subscription_(team.subscribe([this] { doorbell_.ring(); })) {}

NetworkExchange::Peer& NetworkExchange::note(int rank) {
  Peer& peer = peers_.try_emplace(rank, lanes_, rank, doorbell_).first->second;
  if (peer.is_done()) busy_.push_back(&peer);
  round_has_begun_ = true;
  return peer;
}

void NetworkExchange::send(int peer, Bytes bytes) {
  traffic_.network_bytes += bytes.size();
  if (!bytes.empty()) note(peer).sends.push_back(bytes);
}

void NetworkExchange::receive(int peer, MutableBytes bytes) {
  if (!bytes.empty()) note(peer).receives.push_back(bytes);
}

void NetworkExchange::await_all() {
  if (std::exchange(round_has_begun_, false)) ++traffic_.network_rounds;
  wait(true);
}

void NetworkExchange::abandon() {
  for (Peer* peer : busy_) {
    peer->lane.let_go();
    peer->sends.clear();
    peer->receives.clear();
    peer->next_send = peer->next_receive = 0;
  }
  busy_.clear();
}

void NetworkExchange::wait(bool for_sends) {
  const auto is_over = [&] {
    return for_sends ? busy_.empty() : std::ranges::none_of(busy_, &Peer::is_receiving);
  };
  try {
    for (Backoff backoff(watch_->team().cores(), Backoff::spins_on_sockets); !is_over();) {
      if (step(for_sends)) {
        backoff.reset();
        watch_->progressed();
      } else if (is_link_slow_ || !backoff.pause()) {
        sleep(for_sends);
      }
    }
  } catch (...) {
    abandon();
    throw;
  }
}

bool NetworkExchange::step(bool for_sends) {
  bool moved = false;
  for (Peer* peer : busy_) {
    try {
      moved |= step(*peer, for_sends);
    } catch (const BrokenChannel& broken) {
      watch_->link_broke(peer->rank, broken.what());
    }
  }
  if (moved) std::erase_if(busy_, [](const Peer* peer) { return peer->is_done(); });
  return moved;
}

bool NetworkExchange::step(Peer& peer, bool for_sends) {
  bool moved = false;
  if (peer.is_writing()) {
    std::size_t taken = peer.lane.write(std::span(peer.sends).subspan(peer.next_send));
    moved = taken != 0;
    while (taken != 0) {
      Bytes& rest = peer.sends[peer.next_send];
      const std::size_t bytes = std::min(taken, rest.size());
      rest = rest.subspan(bytes);
      taken -= bytes;
      if (rest.empty()) ++peer.next_send;
    }
  }
  while (peer.is_receiving()) {
    MutableBytes& rest = peer.receives[peer.next_receive];
    const std::size_t bytes = peer.lane.read(rest);
    moved |= bytes != 0;
    if (rest = rest.subspan(bytes); !rest.empty()) break;
    if (++peer.next_receive < peer.receives.size()) continue;
    peer.receives.clear();
    peer.next_receive = 0;
  }
  if (peer.sends.empty() || peer.is_writing()) return moved;
  // Waiting for the peer's answer empties the channel, which would cost what is to be received a second copy.
  if (!for_sends || peer.is_receiving()) {
    peer.lane.has_sent();
    return moved;
  }
  if (!peer.lane.has_delivered()) return moved;
  peer.sends.clear();
  peer.next_send = 0;
  return true;
}

void NetworkExchange::sleep(bool for_sends) {
  const std::uint32_t ticket = doorbell_.arm();
  awaited_.clear();
  for (Peer* peer : busy_) {
    peer->lane.prepare_to_sleep();
    if (!for_sends && !peer->is_receiving() && !peer->is_writing()) continue;
    // The first is shown to the other ranks, and one that owes data says more than one that is owed.
    awaited_.insert(peer->is_receiving() ? awaited_.begin() : awaited_.end(), peer->rank);
  }
  if (step(for_sends)) return watch_->progressed();
  const TimePoint start = Clock::now();
  doorbell_.sleep(ticket, watch_->poll(awaited_));
  is_link_slow_ = on_library_thread() && Clock::now() - start > slow_gap;
}

}  // namespace collectives::detail
