#include "channels/network.h"

#include <sys/epoll.h>

#include "base/errors.h"
#include "control/overlay.h"
#include "net/tcp_health.h"

namespace collectives::detail {

Network::Peer::Peer(Network& network, int peer)
    : rank(peer),
      multiplexer(
          [&network](LaneId id) {
            const std::lock_guard lock(network.mutex_);
            return network.open_.contains(id);
          },
          [&network, this] { network.wake(*this); }) {}

Network::Network(ControlPlane& plane)
    : plane_(plane), epoll_(Fd::make_private(::epoll_create1(EPOLL_CLOEXEC))) {
  if (!epoll_) throw_errno("make an epoll set");
}

std::shared_ptr<void> Network::open(LaneId id) {
  const std::lock_guard lock(mutex_);
  open_.insert(id);
  return {nullptr, [this, id](void*) {
            {
              const std::lock_guard close_lock(mutex_);
              open_.erase(id);
            }
            for (Peer* peer : all_peers()) peer->multiplexer.close(id);
          }};
}

Network::Peer& Network::find(int peer) {
  const std::lock_guard lock(mutex_);
  if (peers_.empty()) {
    plane_.loop().post(
        [this] { watcher_.emplace(plane_.loop(), epoll_.get()).once_readable([this] { on_ready(); }); });
  }
  return peers_.try_emplace(peer, *this, peer).first->second;
}

std::vector<Network::Peer*> Network::all_peers() {
  const std::lock_guard lock(mutex_);
  std::vector<Peer*> all;
  all.reserve(peers_.size());
  for (auto& [rank, peer] : peers_) all.push_back(&peer);
  return all;
}

std::function<void()> Network::waker(int peer) {
  return [this, &found = find(peer)] { wake(found); };
}

void Network::wake(Peer& peer) {
  if (!peer.has_sleepers) return;
  const std::lock_guard lock(mutex_);
  peer.has_sleepers = false;
  for (Doorbell* doorbell : peer.sleepers) doorbell->ring();
  peer.sleepers.clear();
}

void Network::watch(Peer& peer, Channel::Readiness readiness) {
  if (readiness.descriptor < 0) return;
  const std::lock_guard lock(mutex_);
  Interest& interest = interests_[readiness.descriptor];
  interest.events |= static_cast<std::uint16_t>(readiness.events);  // poll() and epoll share their bits
  if (std::ranges::count(interest.peers, &peer) == 0) interest.peers.push_back(&peer);
  epoll_event event{.events = interest.events | EPOLLONESHOT, .data = {.fd = readiness.descriptor}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, readiness.descriptor, &event) != 0)
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, readiness.descriptor, &event);
}

void Network::on_ready() {
  std::array<epoll_event, 32> events;
  const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  for (int index = 0; index < count; ++index) {
    std::unique_lock lock(mutex_);
    const auto interest = interests_.extract(int{events[index].data.fd});
    lock.unlock();
    if (!interest) continue;
    for (Peer* peer : interest.mapped().peers) wake(*peer);
  }
  watcher_->once_readable([this] { on_ready(); });
}

// A peer whose socket is full of what this rank has yet to ask for could send nothing in any other group.
void Network::tick() {
  const bool also_read = ++ticks_ % 4 == 0;
  for (Peer* peer : all_peers()) {
    peer->multiplexer.tend(also_read);
    if (peer->multiplexer.take_arrivals()) peer->last_arrival = Clock::now();
  }
}

TimePoint Network::last_arrival(int peer) {
  const std::lock_guard lock(mutex_);
  const auto found = peers_.find(peer);
  return found == peers_.end() ? TimePoint() : found->second.last_arrival.load();
}

std::vector<int> Network::unreachable_peers() {
  std::vector<int> ranks;
  for (Peer* peer : all_peers()) {
    if (peer->multiplexer.is_broken() || (has_sockets() && peer->multiplexer.ask_descriptor(loses_packets)))
      ranks.push_back(peer->rank);
  }
  return ranks;
}

bool Network::can_close() {
  return std::ranges::all_of(all_peers(), [this](Peer* peer) {
    return plane_.gone_since(peer->rank) ||
           (peer->multiplexer.is_idle() &&
            !(has_sockets() && peer->multiplexer.ask_descriptor(has_unsent_bytes)));
  });
}

Lane::Lane(Network& network, int peer, Network::LaneId id, Doorbell& doorbell)
    : network_(network),
      peer_(network.find(peer)),
      id_(id),
      doorbell_(doorbell),
      waits_for_answers_(network.has_sockets()) {
  if (!peer_.is_requested.exchange(true)) network.connect(peer);
}

Lane::~Lane() {
  const std::lock_guard lock(network_.mutex_);
  std::erase(peer_.sleepers, &doorbell_);
}

void Lane::prepare_to_sleep() {
  {
    const std::lock_guard lock(network_.mutex_);
    if (std::ranges::count(peer_.sleepers, &doorbell_) == 0) peer_.sleepers.push_back(&doorbell_);
    peer_.has_sleepers = true;
  }
  network_.watch(peer_, peer_.multiplexer.prepare_to_sleep());
  if (peer_.multiplexer.is_connecting()) network_.plane_.overlay().connector().check_descriptors();
}

}  // namespace collectives::detail
