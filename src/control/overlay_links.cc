// The overlay's links: opening them, losing them, and telling a dead rank from a broken link.
#include "base/errors.h"
#include "base/text.h"
#include "base/wire.h"
#include "control/failure.h"
#include "control/overlay.h"
#include "control/topology.h"
#include "net/address.h"
#include "net/socket.h"
#include "net/tcp_health.h"

namespace collectives::detail {
namespace {

using Purpose = Connector::Purpose;

/// How long a rank that somebody cannot reach has to say, by way of the others, that it is running.
constexpr Milliseconds time_to_object{300};
/// At the end of a job all ranks go within a moment, and need no new links.
constexpr Milliseconds delay_of_new_links{500};
constexpr auto lifetime_of_news = std::chrono::seconds(10);

Connector::Endpoint locate(const Member& member, bool by_unix_socket) {
  if (by_unix_socket) return {.local_socket = member.local_socket};
  return {.addresses = member.addresses, .port = member.port};
}

}  // namespace

Overlay::Overlay(EventLoop& loop, const Admission& world, Milliseconds timeout, Handlers handlers)
    : loop_(loop),
      world_(world),
      timeout_(timeout),
      handlers_(std::move(handlers)),
      spans_hosts_(std::ranges::any_of(world.members, &Member::host)),
      connector_(loop, {.rank = world.rank,
                        .size = static_cast<int>(world.members.size()),
                        .secret = world.secret,
                        .tcp_listener = world.tcp_listener.get(),
                        .local_listener = world.local_listener.get(),
                        .locate =
                            [this](int peer, Purpose purpose) {
                              return locate(world_.members[peer],
                                            purpose == Purpose::control && is_local(peer));
                            },
                        .on_connected =
                            [this](int peer, Purpose purpose, Connection connection) {
                              if (purpose == Purpose::lifeline)
                                return on_lifeline(peer, std::move(connection));
                              purpose == Purpose::control
                                  ? on_connected(peer, std::move(connection))
                                  : handlers_.on_data_connection(peer, std::move(connection));
                            },
                        .on_failed =
                            [this](int peer, Purpose purpose, const std::string& why) {
                              if (purpose == Purpose::lifeline) return;  // deaths are then less certain
                              purpose == Purpose::control ? on_failed(peer, why)
                                                          : handlers_.on_no_data_connection(peer, why);
                            }}),
      peers_(world.members.size()) {}

void Overlay::link_up(const LinkUpLimit& limit) {
  const int size = static_cast<int>(peers_.size());
  std::set<int> missing;
  for (int other = 0; other < size; ++other) {
    if (is_local(other)) missing.insert(other);
  }
  for (const int distance : link_distances(size))
    missing.insert({(world_.rank + distance) % size, (world_.rank + size - distance) % size});
  missing.erase(world_.rank);
  const auto fail = [&](ErrorCode code, const std::vector<int>& culprits, const std::string& what) {
    throw error_from({code, culprits,
                      fmt::format("{} failed on rank {}: {}", limit.is_called_off ? "joining" : "init()",
                                  world_.members[world_.rank].world_rank, what)},
                     world_.members);
  };

  // The higher rank calls. If that takes long the lower one calls too, which finds a rank that has died, and
  // gets through a firewall that lets only one side call.
  const TimePoint deadline = deadline_after(limit.time);
  const TimePoint both_call = deadline_after(Milliseconds(250 + 10 * size));
  const TimePoint both_have_called = std::min(deadline, both_call + std::chrono::seconds(1));
  std::unique_lock lock(mutex_);
  std::vector<int> lifelines = wanted_lifelines();
  while (true) {
    const TimePoint now = Clock::now();
    std::erase_if(missing, [this](int other) {
      const Link* link = peers_[other].link.get();
      return link != nullptr && (link->is_connected() || link->is_closed());
    });
    std::erase_if(lifelines, [this](int other) { return is_lifeline_settled(other); });
    if (missing.empty() && (lifelines.empty() || now >= both_have_called)) break;
    for (const int other : lifelines) {
      if (other < world_.rank || now >= both_call) open_lifeline(other);
    }
    for (const int other : missing) {
      if (other < world_.rank || now >= both_call) link_to(other);
      const std::string& problem = peers_[other].problem;
      if (problem.empty() || (now < both_have_called && !(limit.is_called_off && is_local(other)))) continue;
      fail(ErrorCode::peer_lost, {other},
           fmt::format("it cannot reach {}: {}", describe_process(world_.members, other), problem));
    }
    try {
      connector_.check_descriptors();
    } catch (const Error& error) {
      fail(error.code(), {world_.rank}, error.what());
    }
    if (now >= deadline) {
      const std::vector late(missing.begin(), missing.end());
      fail(ErrorCode::timeout, late,
           fmt::format("{} joined, but did not connect within {}", describe_ranks(world_.members, late),
                       format_duration(limit.time)));
    }
    if (limit.is_called_off) {
      const auto gone = std::ranges::find(peers_, true, &Peer::is_gone) - peers_.begin();
      if (gone != size || limit.is_called_off()) fail(ErrorCode::peer_lost, {}, "another rank has given up");
    }
    links_changed_.wait_for(lock, Milliseconds(limit.is_called_off ? 20 : 250));
  }
  is_up_ = true;
}

void Overlay::leave(TimePoint deadline) {
  std::unique_lock lock(mutex_);
  has_left_ = true;
  const auto has_backlog = [](const Peer& peer) {
    return peer.link && !peer.is_gone && peer.problem.empty() && peer.link->has_backlog();
  };
  const auto drain = [&] {
    flush();
    while (std::ranges::any_of(peers_, has_backlog) && Clock::now() < deadline)
      links_changed_.wait_for(lock, Milliseconds(1));
  };
  drain();
  if (!spans_hosts_) return;
  // Closing a socket with unread news resets it, which the other end could not tell from a broken link.
  pass_on(make_control_frame(header_of({.kind = MessageKind::death}, Route::flood), encode(will_)), -1);
  drain();
}

Link& Overlay::link_to(int peer) {
  std::unique_ptr<Link>& link = peers_[peer].link;
  if (!link) {
    link = std::make_unique<Link>();
    connector_.connect(peer, Purpose::control);
  }
  return *link;
}

void Overlay::on_connected(int peer, Connection connection) {
  // This ends even a wait with no deadline.
  if (!is_local(peer)) close_when_cut_off(connection.fd(), longest_link_silence());
  {
    const std::lock_guard lock(mutex_);
    Link& link = link_to(peer);
    link.attach(
        loop_, std::move(connection), is_local(peer),
        [this, peer](bool has_exited) { on_readable(peer, has_exited); },
        [this, &link] {
          const std::lock_guard resume_lock(mutex_);
          link.resume();
        });
    peers_[peer].problem.clear();
    suspects_.erase(peer);
    neighbours_.push_back(peer);
    for (const auto& [time, frames] : recent_) link.queue(frames);
    link.flush();
  }
  links_changed_.notify_all();
}

void Overlay::on_failed(int peer, const std::string& why) {
  const std::lock_guard lock(mutex_);
  peers_[peer].problem = why;
  if (is_up_) suspect(peer);
  links_changed_.notify_all();
}

void Overlay::note_death(int rank, Events& events) {
  Peer& peer = peers_[rank];
  if (spans_hosts_ && (peer.seen.empty() || !peer.seen[0])) {
    // The notice is the rank's flood number 0, so it spreads once however many ranks give it.
    peer.seen.resize(std::max<std::size_t>(peer.seen.size(), 1));
    peer.seen[0] = true;
    pass_on(make_control_frame({.origin = rank, .kind = MessageKind::death, .route = Route::flood}, {}),
            rank);
  }
  peer.has_died = true;
  if (std::exchange(peer.is_gone, true)) return;
  const auto suspicion = suspects_.extract(rank);
  events.push_back({.rank = rank, .since = suspicion ? suspicion.mapped() : Clock::now()});
  if (!replace_links_at_) replace_links_at_ = deadline_after(delay_of_new_links);
}

void Overlay::suspect(int rank) {
  if (!replace_links_at_) replace_links_at_ = deadline_after(delay_of_new_links);
  if (peers_[rank].is_gone || !suspects_.try_emplace(rank, Clock::now()).second) return;
  flood({.kind = MessageKind::suspicion, .topic = static_cast<std::uint64_t>(rank)}, {});
}

void Overlay::report_link(int one, int other) {
  if (one != other && broken_links_.insert(std::minmax(one, other)).second)
    flood({MessageKind::broken_link, static_cast<std::uint64_t>(one), static_cast<std::uint64_t>(other)}, {});
}

void Overlay::take_link_news(int origin, const FrameHeader& header, Events& events) {
  if (header.kind == MessageKind::death) return note_death(origin, events);
  const auto subject = static_cast<int>(header.topic);
  if (header.kind == MessageKind::suspicion) {
    if (subject == world_.rank) {
      broken_links_.erase(std::minmax(origin, subject));  // so that it is said again
      if (!has_left_) report_link(origin, subject);
    } else if (!peers_[subject].is_gone && std::ranges::count(neighbours_, subject) == 0) {
      suspects_.try_emplace(subject, Clock::now());  // a neighbour goes by its own link
    }
    return;
  }
  const auto other = static_cast<int>(header.team);
  broken_links_.insert(std::minmax(other, subject));
  for (const int end : {other, subject}) {
    if (suspects_.erase(end) != 0 && !peers_[end].problem.empty()) report_link(world_.rank, end);
  }
}

void Overlay::replace_lost_links() {
  const int size = static_cast<int>(peers_.size());
  for (const int distance : link_distances(size)) {
    for (int step = distance; step < size; ++step) {
      const int other = (world_.rank + step) % size;
      if (peers_[other].is_gone || !peers_[other].problem.empty()) continue;
      link_to(other);
      break;
    }
  }
  for (const int other : wanted_lifelines()) open_lifeline(other);
}

bool Overlay::can_split() const noexcept {
  return spans_hosts_ && std::ssize(peers_) > most_fully_linked_ranks;
}

void Overlay::bypass(std::span<const int> silent) {
  // A split takes a run of four ranks on either side. On an overloaded machine all ranks may seem silent, so
  // the links that this opens are limited.
  constexpr std::size_t least_silent = 6;
  constexpr std::size_t most_at_once = 8;
  constexpr std::size_t most_in_all = 32;
  const std::lock_guard lock(mutex_);
  std::vector<int> unlinked;
  std::ranges::copy_if(silent, std::back_inserter(unlinked), [this](int rank) { return !peers_[rank].link; });
  if (silent.size() < least_silent || unlinked.size() == silent.size() || has_left_) return;
  const std::size_t count = std::min({unlinked.size(), most_at_once, most_in_all - bypasses_});
  for (std::size_t index = 0; index < count; ++index)
    link_to(unlinked[(static_cast<std::size_t>(world_.rank) + index * unlinked.size() / count) %
                     unlinked.size()]);
  bypasses_ += count;
}

Milliseconds Overlay::longest_link_silence() const {
  using std::chrono::seconds;
  return std::clamp<Milliseconds>(timeout_, seconds(5), seconds(300)) + seconds(5);
}

void Overlay::close_silent_links() {
  if (!spans_hosts_ || Clock::now() < next_look_for_silence_) return;
  next_look_for_silence_ = deadline_after(Milliseconds(500));
  for (const int neighbour : remote_neighbours()) {
    std::unique_lock lock(mutex_);
    Link& link = *peers_[neighbour].link;
    if (!is_cut_off(link.socket(), longest_link_silence())) continue;
    link.give_up();
    lock.unlock();
    on_readable(neighbour, false);
  }
}

void Overlay::tick() {
  connector_.tick();
  close_silent_links();
  Events events;
  {
    const std::lock_guard lock(mutex_);
    const TimePoint now = Clock::now();
    // Each rank concludes this for itself: across a partition, the two sides differ on who is gone.
    std::erase_if(suspects_, [&](const auto& suspicion) {
      const auto [rank, since] = suspicion;
      if (now < since + time_to_object) return false;
      peers_[rank].is_gone = true;
      events.push_back({.rank = rank, .since = since});
      if (!replace_links_at_) replace_links_at_ = now;
      return true;
    });
    if (replace_links_at_ && now >= *replace_links_at_ && spans_hosts_ && !has_left_) {
      replace_links_at_.reset();
      replace_lost_links();
    }
    while (is_up_ && !recent_.empty() && now >= recent_.front().first + lifetime_of_news) recent_.pop_front();
  }
  report(std::move(events));
}

bool Overlay::is_linked(int other) {
  const std::lock_guard lock(mutex_);
  return peers_[other].link && peers_[other].link->is_connected();
}

std::vector<int> Overlay::remote_neighbours() {
  const std::lock_guard lock(mutex_);
  std::vector<int> remote = neighbours_;
  std::erase_if(remote, [this](int rank) { return is_local(rank) || peers_[rank].is_gone; });
  return remote;
}

std::string Overlay::own_address_towards(int other) {
  if (is_local(other)) return loopback_address;
  const std::lock_guard lock(mutex_);
  const Link* link = peers_[other].link.get();
  return link != nullptr && link->is_connected() ? local_address(link->socket())
                                                 : world_.members[world_.rank].addresses.front();
}

bool Overlay::has_hung_up(int other) {
  const std::lock_guard lock(mutex_);
  const Peer& peer = peers_[other];
  return peer.is_gone && !(peer.link && peer.link->is_connected());
}

bool Overlay::is_presumed_dead(int other) {
  const std::lock_guard lock(mutex_);
  return peers_[other].is_gone && !peers_[other].has_died;
}

void Overlay::report_broken_link(RankPair ends) {
  const std::lock_guard lock(mutex_);
  report_link(ends.first, ends.second);
}

std::set<Overlay::RankPair> Overlay::broken_links() {
  const std::lock_guard lock(mutex_);
  return broken_links_;
}

bool Overlay::is_cut_off_from(int other) {
  const std::lock_guard lock(mutex_);
  return !peers_[other].problem.empty() && !peers_[other].is_gone && !suspects_.contains(other) &&
         broken_links_.contains(std::minmax(other, world_.rank));
}

std::vector<int> Overlay::unreachable_peers() {
  std::vector<int> peers = connector_.unanswered();
  const std::lock_guard lock(mutex_);
  for (const int neighbour : neighbours_) {
    if (!is_local(neighbour) && loses_packets(peers_[neighbour].link->socket())) peers.push_back(neighbour);
  }
  return peers;
}

}  // namespace collectives::detail
