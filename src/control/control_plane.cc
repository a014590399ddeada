#include "control/control_plane.h"

#include "base/wire.h"
#include "control/team.h"

namespace collectives::detail {
namespace {

std::string encode_failure(const Failure& failure) {
  return encode(failure.code, failure.culprits, failure.cause);
}

Failure read_failure(WireReader& body) {
  return {body.get<ErrorCode>(), body.get<std::vector<int>>(), body.get<std::string>()};
}

}  // namespace

void ControlPlane::open() {
  const std::lock_guard lock(mutex_);
  open_ = true;
  for (auto& [from, message] : std::exchange(held_, {})) {
    if (message) {
      dispatch(from, std::move(*message));
    } else {
      mark_gone(from);
    }
  }
}

void ControlPlane::attach(Team& team) {
  const std::lock_guard lock(mutex_);
  if (teams_.contains(team.id())) throw_invalid("{} already exists on this rank", team.label());
  team.slot_ = page_.claim(peers_[rank()].row, team.id(), team.label());
  teams_[team.id()] = &team;
}

void ControlPlane::detach(Team& team) noexcept {
  const std::lock_guard lock(mutex_);
  teams_.erase(team.id());
}

std::shared_ptr<void> ControlPlane::every_tick(std::function<void()> chore) {
  const std::lock_guard lock(mutex_);
  const auto entry = chores_.insert(chores_.end(), std::move(chore));
  return {nullptr, [this, entry](void*) {
            const std::lock_guard erase_lock(mutex_);
            chores_.erase(entry);
          }};
}

void ControlPlane::send(int to, const Envelope& envelope, std::string_view body, int fd) {
  if (to != rank()) peers_[to].link->send(envelope, body, fd);
}

Fd ControlPlane::dial(int to, Purpose purpose, TimePoint deadline) const {
  return doorman_.value().dial(to, false, purpose, deadline);
}

void ControlPlane::announce(std::uint64_t team, const Failure& failure) {
  const std::string body = encode_failure(failure);
  for (int other = 0; other < size(); ++other) send(other, {MessageKind::failure, team}, body);
}

void ControlPlane::on_message(int from, Message message) {
  const std::lock_guard lock(mutex_);
  if (open_) return dispatch(from, std::move(message));
  if (message.envelope.kind == MessageKind::status_page) {
    page_file_ = std::move(message.fd);
    changed_.notify_all();
  } else {
    held_.emplace_back(from, std::move(message));
  }
}

void ControlPlane::dispatch(int from, Message message) {
  const auto found = teams_.find(message.envelope.team);
  Team* team = found == teams_.end() ? nullptr : found->second;
  WireReader body(message.body);
  switch (message.envelope.kind) {
    case MessageKind::failure:
      if (team != nullptr && team->rank_of(from) >= 0) team->fail(read_failure(body));
      return;
    case MessageKind::last_error:
      if (peers_[from].last_error) {
        peers_[from].former_last_error = *peers_[from].last_error;
        peers_[from].recovered = Clock::now();
      }
      peers_[from].last_error = body.done() ? std::nullopt : std::optional(read_failure(body));
      return;
    case MessageKind::obituary:
      return mark_gone(static_cast<int>(message.envelope.topic));
    case MessageKind::query:
      return answer(from, message);
    case MessageKind::answer:
      return take_answer(from, message);
    case MessageKind::heartbeat:
      peers_[from].status = body.get<RankStatus>();
      return send(from, {.kind = MessageKind::receipt});
    case MessageKind::receipt:
      peers_[from].owes_receipt = false;
      return;
    default:
      if (team != nullptr) team->deliver(from, std::move(message));
  }
}

void ControlPlane::mark_gone(int other) {
  if (peers_[other].gone_since) return;
  peers_[other].gone_since = Clock::now();
  anyone_gone_.store(true, std::memory_order_release);
  changed_.notify_all();
  for (const auto& [id, team] : teams_) {
    if (team->rank_of(other) >= 0) team->alert();
  }
  // Other hosts cannot watch the process, and a child may be holding its sockets open.
  if (read_page(other).empty()) return;
  for (int remote = 0; remote < size(); ++remote) {
    if (!is_local(remote))
      send(remote, {.kind = MessageKind::obituary, .topic = static_cast<unsigned>(other)});
  }
}

std::optional<TimePoint> ControlPlane::gone_since(int other) {
  const std::lock_guard lock(mutex_);
  return peers_[other].gone_since;
}

std::optional<Failure> ControlPlane::last_error_of(int other) {
  const std::lock_guard lock(mutex_);
  return peers_[other].last_error;
}

void ControlPlane::set_last_error(const std::optional<Failure>& last_error) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(peers_[rank()].last_error, last_error) == last_error) return;
  has_last_error_.store(last_error.has_value(), std::memory_order_relaxed);
  const std::string body = last_error ? encode_failure(*last_error) : std::string();
  for (int other = 0; other < size(); ++other) send(other, {.kind = MessageKind::last_error}, body);
}

RankStatus ControlPlane::read_page(int other) const {
  return is_local(other) ? page_.read(peers_[other].row) : RankStatus();
}

void ControlPlane::tick() {
  if (doorman_) doorman_->tidy();
  const std::lock_guard lock(mutex_);
  if (!open_) return;
  for (const auto& [id, team] : teams_) team->tick();
  for (const auto& chore : chores_) chore();
  send_heartbeat();
}

// A stopped rank cannot answer a query, and a host that is cut off cannot answer for it. So each rank
// leaves its status, whenever that has changed, with a rank of another host. It passes over one that
// has not read the last, because the kernel would take a full socket for a host that is cut off.
void ControlPlane::send_heartbeat() {
  for (int step = 1; step < size(); ++step) {
    const int other = (rank() + step) % size();
    if (is_local(other) || peers_[other].gone_since || peers_[other].owes_receipt) continue;
    RankStatus status = read_page(rank());
    for (GroupStatus& group : status) group.stalled = -1;
    std::string body = encode(status);
    if (body == last_heartbeat_) return;
    peers_[other].owes_receipt = true;
    send(other, {.kind = MessageKind::heartbeat}, body);
    last_heartbeat_ = std::move(body);
    return;
  }
}

void ControlPlane::ask_everyone() {
  std::vector<int> silent;
  for (int other = 0; other < size(); ++other) {
    if (peers_[other].silent_since && !is_local(other)) silent.push_back(other);
  }
  const std::string body = encode(silent);
  ++queries_;
  for (int other = 0; other < size(); ++other) {
    if (other == rank()) continue;
    if (!peers_[other].silent_since) peers_[other].silent_since = Clock::now();
    send(other, {.kind = MessageKind::query, .topic = queries_}, body);
  }
}

void ControlPlane::answer(int to, const Message& query) {
  WireWriter body;
  body.put(rank()).put(read_page(rank()));
  for (const int other : WireReader(query.body).get<std::vector<int>>()) {
    const RankStatus status = is_local(other) ? read_page(other) : peers_[other].status;
    if (other != rank() && !status.empty()) body.put(other).put(status);
  }
  send(to, {.kind = MessageKind::answer, .topic = query.envelope.topic}, body.take());
}

void ControlPlane::take_answer(int from, const Message& answer) {
  const auto progress = [](const RankStatus& status) {
    std::uint64_t calls = 0;
    for (const GroupStatus& group : status) calls += group.entered + group.completed + 1;
    return calls;
  };
  for (WireReader body(answer.body); !body.done();) {
    const int other = body.get<int>();
    auto status = body.get<RankStatus>();
    // Of several second-hand accounts, the one that has got furthest is the latest.
    if (other == from || (peers_[other].silent_since && progress(status) >= progress(peers_[other].status))) {
      peers_[other].status = std::move(status);
    }
  }
  Peer& peer = peers_[from];
  peer.answered = answer.envelope.topic;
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
    while (!has_answered() && !peer.gone_since) {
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
    sightings[other].last_error = peer.last_error;
    if (!peer.last_error && peer.recovered > excused_since &&
        std::ranges::all_of(peer.former_last_error.culprits, is_silent)) {
      sightings[other].last_error = peer.former_last_error;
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
