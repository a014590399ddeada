#include "control/control_plane.h"

#include <thread>

#include "base/sizes.h"
#include "base/wire.h"
#include "control/data_network.h"
#include "control/overlay.h"
#include "control/team.h"

namespace collectives::detail {
namespace {

/// A control thread that has not run for this long may have seemed silent to others.
constexpr Milliseconds shortest_pause = ControlPlane::patience - 2 * ControlPlane::tick_period;

}  // namespace

ControlPlane::ControlPlane(Admission admission, const LinkUpLimit& limit)
    : world_(std::move(admission)), loop_(logger()), peers_(world_.members.size()) {
  for (int other = 0; other < size(); ++other) {
    if (is_local(other)) peers_[other].row = local_count_++;
  }
  try {
    start(limit);
  } catch (...) {
    loop_.stop();
    throw;
  }
}

void ControlPlane::start(const LinkUpLimit& limit) {
  // A host's first rank makes the status page, and hands it to the others.
  const bool makes_page = peers_[rank()].row == 0;
  if (makes_page) page_file_ = make_memory_file(StatusPage::bytes_for(local_count_));
  overlay_ = std::make_unique<Overlay>(
      loop_, world_, config().timeout,
      Overlay::Handlers{
          .on_message = [this](int from, Message message) { on_message(from, std::move(message)); },
          .on_gone =
              [this](int other, TimePoint since) {
                const std::lock_guard lock(mutex_);
                if (open_) return mark_gone(other, since);
                held_.emplace_back(other, std::nullopt);
                changed_.notify_all();
              },
          .on_data_connection =
              [this](int peer, Connection connection) {
                if (DataNetwork* tcp = find_network(tcp_network))
                  tcp->on_connection(peer, std::move(connection));
              },
          .on_no_data_connection =
              [this](int peer, const std::string& why) {
                if (DataNetwork* tcp = find_network(tcp_network)) tcp->on_no_connection(peer, why);
              }});
  if (size() > 1) loop_.start(tick_period, [this] { tick(); });
  overlay_->link_up(limit);
  for (int other = 0; makes_page && other < size(); ++other) {
    if (is_local(other)) overlay_->send(other, {.kind = MessageKind::status_page}, {}, page_file_->get());
  }

  const auto maker = static_cast<int>(std::ranges::find(peers_, 0, &Peer::row) - peers_.begin());
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline_after(limit.time),
                      [&] { return page_file_ || overlay_->has_hung_up(maker); });
  if (!page_file_) {
    throw Error(overlay_->has_hung_up(maker) ? ErrorCode::peer_lost : ErrorCode::timeout,
                fmt::format("init() failed on rank {}: {} joined, and then fell silent", logger().rank,
                            describe_process(world_.members, maker)),
                {world_.members[maker].world_rank});
  }
  if (!*page_file_) throw_errno("receive shared memory", EMFILE);
  page_ = StatusPage(*page_file_, local_count_);
  page_file_.reset();
}

ControlPlane::~ControlPlane() {
  // Last words tell the others that this rank left in good order, but a stopped peer must not keep it.
  const TimePoint deadline = deadline_after(Milliseconds(1000 + 10 * size()));
  {
    const std::lock_guard lock(mutex_);
    tell_departures();
  }
  for (DataNetwork* network : networks()) {
    while (!network->can_close() && Clock::now() < deadline) std::this_thread::sleep_for(Milliseconds(1));
  }
  overlay_->leave(std::max(deadline, deadline_after(patience)));
  loop_.stop();
}

void ControlPlane::open() {
  const std::lock_guard lock(mutex_);
  open_ = true;
  for (auto& [from, message] : std::exchange(held_, {})) {
    message ? dispatch(from, std::move(*message)) : mark_gone(from, Clock::now());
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
  // Each notice floods the world, and when a large job ends all its ranks drop all their groups at once.
  constexpr int most_floods_per_tick = 2;
  const Departure departure{team.id(), team.status().completed()};
  if (is_large() && !overlay_->are_local(team.plane_ranks()) && ++recent_departures_ > most_floods_per_tick)
    return untold_departures_.push_back(departure);
  overlay_->announce(team.plane_ranks(), {MessageKind::left, departure.team, departure.completed});
}

void ControlPlane::tell_departures() {
  recent_departures_ = 0;
  if (!untold_departures_.empty())
    overlay_->broadcast({.kind = MessageKind::left_several}, encode(std::exchange(untold_departures_, {})));
}

bool ControlPlane::is_large() const noexcept { return overlay_->is_large(); }

std::shared_ptr<void> ControlPlane::every_tick(std::function<void()> chore) {
  const std::lock_guard lock(mutex_);
  const auto entry = chores_.insert(chores_.end(), std::move(chore));
  return {nullptr, [this, entry](void*) {
            const std::lock_guard erase_lock(mutex_);
            chores_.erase(entry);
          }};
}

DataNetwork& ControlPlane::data_network(std::uint64_t id,
                                        const std::function<std::unique_ptr<DataNetwork>()>& make) {
  const std::lock_guard lock(networks_mutex_);
  if (!networks_.contains(id)) networks_.emplace(id, make());
  return *networks_[id];
}

DataNetwork* ControlPlane::find_network(std::uint64_t id) {
  const std::lock_guard lock(networks_mutex_);
  return networks_.contains(id) ? networks_[id].get() : nullptr;
}

std::vector<DataNetwork*> ControlPlane::networks() {
  const std::lock_guard lock(networks_mutex_);
  std::vector<DataNetwork*> all;
  all.reserve(networks_.size());
  for (const auto& [id, network] : networks_) all.push_back(network.get());
  return all;
}

void ControlPlane::on_message(int from, Message message) {
  if (message.envelope.kind == MessageKind::query) return answer(from, message);
  if (message.envelope.kind == MessageKind::channel_address) {
    if (DataNetwork* network = find_network(message.envelope.topic)) network->on_address(from, message.body);
    return;
  }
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
  Peer& peer = peers_[from];
  WireReader body(message.body);
  switch (message.envelope.kind) {
    case MessageKind::last_error:
      if (peer.last_error) {
        peer.former_error = *peer.last_error;
        peer.recovered = Clock::now();
      }
      peer.last_error = body.done() ? std::nullopt : std::optional(weigh_failure(message.body));
      return;
    case MessageKind::left_several:
      for (const auto [team, completed] : body.get<std::vector<Departure>>())
        dispatch(from, {.envelope = {MessageKind::left, team, completed}});
      return;
    case MessageKind::answer:
      return take_answer(from, message);
    case MessageKind::heartbeat:
      peer.status = read_status(body);
      return overlay_->send(from, {.kind = MessageKind::receipt});
    case MessageKind::receipt:
      peer.owes_receipt = false;
      return;
    default:
      if (const auto team = teams_.find(message.envelope.team); team != teams_.end())
        team->second->deliver(from, std::move(message));
  }
}

void ControlPlane::mark_gone(int other, TimePoint since) {
  peers_[other].gone_since = since;
  anyone_gone_.store(true, std::memory_order_release);
  changed_.notify_all();
  for (const auto& [id, team] : teams_) {
    if (team->rank_of(other) >= 0) team->alert();
  }
}

std::optional<TimePoint> ControlPlane::gone_since(int other) {
  const std::lock_guard lock(mutex_);
  return peers_[other].gone_since;
}

TimePoint ControlPlane::last_data_from(int other) {
  TimePoint last{};
  for (DataNetwork* network : networks()) last = std::max(last, network->last_arrival(other));
  return last;
}

std::optional<Failure> ControlPlane::last_error_of(int other) {
  const std::lock_guard lock(mutex_);
  return peers_[other].last_error;
}

void ControlPlane::set_last_error(const std::optional<Failure>& error) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(peers_[rank()].last_error, error) == error) return;
  has_last_error_.store(error.has_value(), std::memory_order_relaxed);
  if (!error) return overlay_->broadcast({.kind = MessageKind::last_error});
  // Every member of a failed group tells this to every rank, so a long account loses its later lines.
  constexpr std::size_t most_bytes = 2 * kib;
  Failure told = *error;
  told.cause.resize(std::min(told.cause.size(), told.cause.find('\n', most_bytes)));
  overlay_->broadcast({.kind = MessageKind::last_error}, encode_failure(told));
}

Failure ControlPlane::weigh_failure(std::string_view bytes) const {
  Failure failure = decode_failure(bytes, size());
  const TimePoint now = Clock::now();
  const bool was_paused =
      now >= last_tick_.load() + shortest_pause ||
      (last_pause_.load() != TimePoint{} && now < last_pause_.load() + std::chrono::minutes(1));
  if (failure.witness < 0 || is_local(failure.witness) || was_paused ||
      std::ranges::count(failure.unheard, rank()) == 0)
    return failure;
  Failure own{ErrorCode::timeout,
              {failure.witness},
              describe_process(world_.members, failure.witness) +
                  " was cut off from this rank and others, and gave up waiting for them"};
  // The other half must not believe this either.
  if (2 * std::ssize(failure.unheard) <= size()) {
    own.witness = rank();
    for (int other = 0; other < size(); ++other) {
      if (!std::ranges::binary_search(failure.unheard, other)) own.unheard.push_back(other);
    }
  }
  return own;
}

RankStatus ControlPlane::read_page(int other) const {
  return is_local(other) ? page_.read(peers_[other].row) : RankStatus();
}

void ControlPlane::tick() {
  if (const TimePoint now = Clock::now(); now >= last_tick_.exchange(now) + shortest_pause) last_pause_ = now;
  overlay_->tick();
  for (DataNetwork* network : networks()) network->tick();
  const std::lock_guard lock(mutex_);
  if (!open_) return;
  for (const auto& chore : chores_) chore();
  tell_departures();
  route_around_the_silent();
  send_heartbeat();
}

}  // namespace collectives::detail
