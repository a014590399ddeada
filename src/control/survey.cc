// How a control plane learns what every rank is doing.
#include <bit>

#include "base/wire.h"
#include "control/data_network.h"
#include "control/overlay.h"
#include "control/team.h"

namespace collectives::detail {

// A stopped rank cannot answer a query, and a host that is cut off cannot answer for it. So each rank
// leaves its status, whenever that has changed, with a rank of another host. It passes over one that
// has not read the last, because the kernel would take a full socket for a host that is cut off.
void ControlPlane::send_heartbeat() {
  if (!overlay_->spans_hosts()) return;
  RankStatus status = read_page(rank());
  for (GroupStatus& group : status) group.stalled = -1;
  std::string body = encode(status);
  if (body == last_heartbeat_) return;
  for (const int other : overlay_->remote_neighbours()) {
    if (std::exchange(peers_[other].owes_receipt, true)) continue;
    overlay_->send(other, {.kind = MessageKind::heartbeat}, body);
    last_heartbeat_ = std::move(body);
    return;
  }
}

bool ControlPlane::is_turn_to_survey(TimePoint due) const noexcept {
  if (!is_large()) return true;
  // Twice as many ranks follow at each step, in case the first ones are in no such wait.
  const TimePoint own_turn =
      due + tick_period * static_cast<int>(std::bit_width(static_cast<unsigned>(rank())));
  // Surveys that bring no verdict must not keep this rank from its own for ever.
  const TimePoint latest = due + 4 * patience + Milliseconds(10) * rank();
  return Clock::now() >= std::min(std::max(own_turn, others_last_query_.load() + 2 * patience), latest);
}

std::vector<int> ControlPlane::unreachable_peers() {
  std::vector<int> peers = overlay_->unreachable_peers();
  for (DataNetwork* network : networks())
    std::ranges::copy(network->unreachable_peers(), std::back_inserter(peers));
  return peers;
}

void ControlPlane::ask_everyone() {
  std::vector<int> silent;
  for (int other = 0; other < size(); ++other) {
    if (peers_[other].silent_since && !is_local(other)) silent.push_back(other);
    if (other != rank() && !peers_[other].silent_since) peers_[other].silent_since = Clock::now();
  }
  loop_.post([this] {
    std::vector<int> unreachable = unreachable_peers();
    const std::lock_guard lock(mutex_);
    peers_[rank()].unreachable = std::move(unreachable);
  });
  overlay_->broadcast({.kind = MessageKind::query, .topic = ++queries_},
                      encode(silent, std::vector(wanted_wills_.begin(), wanted_wills_.end())));
  if (!route_around_at_ && overlay_->spans_hosts()) route_around_at_ = deadline_after(patience / 4);
}

void ControlPlane::check_reach() noexcept {
  TimePoint none{};
  if (overlay_->can_split()) reach_in_doubt_since_.compare_exchange_strong(none, Clock::now());
}

// A link to a rank that is stopped or cut off stays open, so running ranks may be silent only because all
// relays on the way to them are. A new link brings them the recent floods, the query among them.
void ControlPlane::route_around_the_silent() {
  if (const TimePoint since = reach_in_doubt_since_; since != TimePoint{}) {
    // A rank that this one hears from does as well.
    const bool is_done = others_last_query_.load() > since;
    if (is_done || is_turn_to_survey(since)) {
      reach_in_doubt_since_ = TimePoint{};
      if (!is_done) ask_everyone();
    }
  }
  if (!route_around_at_ || Clock::now() < *route_around_at_) return;
  route_around_at_.reset();
  std::vector<int> silent;
  for (int other = 0; other < size(); ++other) {
    if (peers_[other].silent_since && !peers_[other].gone_since) silent.push_back(other);
  }
  overlay_->bypass(silent);
}

RankStatus ControlPlane::read_status(WireReader& body) const {
  auto status = body.get<RankStatus>();
  for (GroupStatus& group : status) {
    if (group.awaited.rank >= size()) throw_error(ErrorCode::system, "a rank's status is malformed");
    group.label.back() = '\0';
  }
  return status;
}

void ControlPlane::answer(int to, const Message& query) {
  others_last_query_ = Clock::now();
  WireWriter body;
  body.put(unreachable_peers());
  const std::lock_guard lock(mutex_);
  WireReader question(query.body);
  const auto silent = question.get<std::vector<int>>();
  WireWriter wills;
  for (const int other : question.get<std::vector<int>>()) {
    if (const std::optional<Will> will = find_will(other); will && (will->is_last || other == rank()))
      wills.put(other).put(will->disowned);
  }
  body.put(wills.take()).put(rank()).put(open_ ? read_page(rank()) : RankStatus());
  for (const int other : silent) {
    const RankStatus& last_heard = peers_.at(other).status;
    const RankStatus status = open_ && is_local(other) ? read_page(other) : last_heard;
    if (other != rank() && !status.empty()) body.put(other).put(status);
  }
  overlay_->reply_surely(to, {.kind = MessageKind::answer, .topic = query.envelope.topic}, body.take());
}

void ControlPlane::take_answer(int from, const Message& answer) {
  const auto progress = [](const RankStatus& status) {
    std::uint64_t calls = 0;
    for (const GroupStatus& group : status) calls += group.entered + group.completed + 1;
    return calls;
  };
  WireReader body(answer.body);
  peers_[from].unreachable = body.get<std::vector<int>>();
  const auto wills = body.get<std::string>();
  for (WireReader list(wills); !list.done();) {
    const int other = list.get<int>();
    Will will{list.get<std::vector<int>>(), other != from};
    // A running rank's answer to an earlier query may be out of date.
    const bool is_current = will.is_last || answer.envelope.topic == queries_;
    if (std::optional<Will>& known = peers_.at(other).will; is_current && !(known && known->is_last))
      known = std::move(will);
  }
  while (!body.done()) {
    const int other = body.get<int>();
    RankStatus status = read_status(body);
    // Of several second-hand accounts, the one that has got furthest is the latest.
    if (other == from ||
        (peers_.at(other).silent_since && progress(status) >= progress(peers_[other].status))) {
      peers_[other].status = std::move(status);
    }
  }
  Peer& peer = peers_[from];
  peer.answered = answer.envelope.topic;
  peer.is_back = peer.gone_since.has_value();
  peer.silent_since = peer.answered == queries_ ? std::nullopt : std::optional(Clock::now());
  changed_.notify_all();
}

void ControlPlane::probe() {
  const std::lock_guard lock(mutex_);
  ask_everyone();
}

std::vector<Sighting> ControlPlane::survey(TimePoint excused_since) {
  std::unique_lock lock(mutex_);
  std::vector<Sighting> sightings(peers_.size());
  // The page is read first: a rank that arrives during the survey was still late.
  for (int other = 0; other < size(); ++other) sightings[other].status = read_page(other);
  ask_everyone();
  const std::uint64_t query = queries_;
  // This process may itself have been stopped since the probe, with the answers still unread.
  const TimePoint soonest = deadline_after(tick_period);
  for (int other = 0; other < size(); ++other) {
    const Peer& peer = peers_[other];
    const auto has_answered = [&] { return other == rank() || peer.answered >= query; };
    while (!has_answered() && (!peer.gone_since || peer.is_back)) {
      const TimePoint give_up = std::max(peer.silent_since.value_or(soonest) + patience, soonest);
      if (Clock::now() >= give_up) break;
      changed_.wait_until(lock, give_up);
    }
    if (peer.gone_since) sightings[other].state = Sighting::State::gone;
    if (has_answered()) sightings[other].state = Sighting::State::answered;
  }
  for (int other = 0; other < size(); ++other) {
    if (!is_local(other)) sightings[other].status = peers_[other].status;
    const Peer& peer = peers_[other];
    const auto is_silent = [&](int culprit) { return sightings[culprit].state == Sighting::State::silent; };
    sightings[other].unreachable = peer.unreachable;
    sightings[other].last_error = peer.last_error;
    if (!peer.last_error && peer.recovered > excused_since &&
        std::ranges::all_of(peer.former_error.culprits, is_silent)) {
      sightings[other].last_error = peer.former_error;
    }
  }
  return sightings;
}

void ControlPlane::release_waiters(std::span<const Sighting> sightings, const Failure& failure) {
  const std::lock_guard lock(mutex_);
  for (const GroupStatus& mine : read_page(rank())) {
    const auto waits_for_me = [&](const Sighting& sighting) {
      const GroupStatus* theirs = find_group(sighting.status, mine.id);
      if (sighting.state != Sighting::State::answered || theirs == nullptr) return false;
      const auto [awaited, wait] = theirs->awaited;
      return theirs->stalled >= patience.count() &&
             (wait == Wait::elsewhere ? awaited == rank() : mine.reached(wait) < theirs->reached(wait));
    };
    const auto team = teams_.find(mine.id);
    if (team != teams_.end() && std::ranges::any_of(sightings, waits_for_me)) team->second->fail(failure);
  }
}

}  // namespace collectives::detail
