// The overlay's messages.
#include "control/overlay.h"

#include "base/errors.h"
#include "base/sizes.h"
#include "base/wire.h"
#include "net/tcp_health.h"

namespace collectives::detail {
namespace {

constexpr std::size_t most_recent_chunks = 8;
constexpr std::size_t most_missed_floods = 1U << 24U;

}  // namespace

bool Overlay::are_local(std::span<const int> ranks) const noexcept {
  return !spans_hosts_ || std::ranges::all_of(ranks, [this](int rank) { return is_local(rank); });
}

FrameHeader Overlay::header_of(const Envelope& envelope, Route route) const {
  return {.team = envelope.team,
          .topic = envelope.topic,
          .origin = world_.rank,
          .kind = envelope.kind,
          .route = route};
}

void Overlay::send(int to, const Envelope& envelope, std::string_view body, int fd) {
  const std::lock_guard lock(mutex_);
  send_directly(to, envelope, body, fd);
}

void Overlay::send_directly(int to, const Envelope& envelope, std::string_view body, int fd) {
  if (to == world_.rank || peers_[to].is_gone) return;
  if (!peers_[to].problem.empty()) return flood(envelope, body, {&to, 1});
  FrameHeader header = header_of(envelope, Route::direct);
  header.has_extra = fd >= 0 ? 1 : 0;
  Link& link = link_to(to);
  link.queue(make_control_frame(header, body), fd);
  link.flush();
}

void Overlay::multicast(std::span<const int> to, const Envelope& envelope, std::string_view body) {
  const std::lock_guard lock(mutex_);
  if (!are_local(to)) return flood(envelope, body, to);
  for (const int rank : to) send_directly(rank, envelope, body, -1);
}

void Overlay::announce(std::span<const int> members, const Envelope& envelope, std::string_view body) {
  are_local(members) ? multicast(members, envelope, body) : broadcast(envelope, body);
}

void Overlay::broadcast(const Envelope& envelope, std::string_view body) {
  const std::lock_guard lock(mutex_);
  if (spans_hosts_) return flood(envelope, body);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) send_directly(rank, envelope, body, -1);
}

void Overlay::reply(int to, const Envelope& envelope, std::string_view body) {
  const std::lock_guard lock(mutex_);
  if (is_local(to)) return send_directly(to, envelope, body, -1);
  FrameHeader header = header_of(envelope, Route::back);
  header.number = static_cast<std::uint32_t>(to);
  queue(peers_[to].way_back, make_control_frame(header, body));
  flush();
}

void Overlay::reply_surely(int to, const Envelope& envelope, std::string_view body) {
  std::unique_lock lock(mutex_);
  const int way_back = peers_[to].way_back;
  if (!is_local(to) && (!is_large() || way_back < 0 || !peers_[way_back].link->is_connected() ||
                        loses_packets(peers_[way_back].link->socket()))) {
    return flood(envelope, body, {&to, 1});
  }
  lock.unlock();
  reply(to, envelope, body);
}

void Overlay::flood(const Envelope& envelope, std::string_view body, std::span<const int> recipients) {
  FrameHeader header = header_of(envelope, Route::flood);
  header.number = ++floods_;
  pass_on(recipients.empty() ? make_control_frame(header, body)
                             : make_control_frame(header, body, recipients, static_cast<int>(peers_.size())),
          -1);
  flush();
}

void Overlay::pass_on(std::string_view frame, int except) {
  for (const int neighbour : neighbours_) {
    if (neighbour != except) peers_[neighbour].link->queue(frame);
  }
  const std::size_t chunk_bytes = std::min(256 * peers_.size(), 32 * kib);
  if (recent_.empty() || recent_.back().second.size() >= chunk_bytes) recent_.emplace_back();
  // A neighbour that has yet to link up has missed everything.
  while (is_up_ && recent_.size() > most_recent_chunks) recent_.pop_front();
  recent_.back().first = Clock::now();
  recent_.back().second += frame;
}

void Overlay::queue(int to, std::string_view frame) {
  if (to >= 0) peers_[to].link->queue(frame);
}

void Overlay::flush() {
  for (const int neighbour : neighbours_) peers_[neighbour].link->flush();
}

void Overlay::take(int neighbour, const ControlFrame& frame, Events& events) {
  const FrameHeader& header = frame.header;
  Peer& origin = peers_[header.origin];
  Fd fd;
  if (header.route == Route::flood) {
    if (header.number > origin.seen.size() + most_missed_floods)
      throw_error(ErrorCode::system, "a flood's number is too high");
    if (origin.seen.size() <= header.number) origin.seen.resize(std::size_t{header.number} + 1);
    if (header.origin == world_.rank || origin.seen[header.number]) return;
    origin.seen[header.number] = true;
    // Only the latest flood sets the way back, so the ways have no loop.
    if (header.number != 0 && header.number == origin.seen.size() - 1) origin.way_back = neighbour;
    pass_on(frame.bytes, neighbour);
  } else if (!frame.is_for(world_.rank)) {
    queue(peers_[header.number].way_back, frame.bytes);
  } else if (std::deque<Fd>& fds = peers_[neighbour].link->inbox_fds; header.has_extra != 0 && !fds.empty()) {
    fd = std::move(fds.front());
    fds.pop_front();
  }
  if (header.kind == MessageKind::death && !frame.body.empty()) {  // in its own words
    origin.will = WireReader(frame.body).get<std::vector<int>>();
    origin.has_certainly_ended = true;
  }
  if (header.kind >= MessageKind::death) {
    take_link_news(header.origin, header, events);
  } else if (frame.is_for(world_.rank)) {
    events.push_back(
        {header.origin,
         Message{{header.kind, header.team, header.topic}, std::string(frame.body), std::move(fd)}});
  }
}

void Overlay::on_readable(int peer, bool has_exited) {
  Events events;
  std::unique_lock lock(mutex_);
  Link& link = *peers_[peer].link;
  Link::End end = link.receive(has_exited);
  std::string_view rest = link.inbox;
  try {
    while (const auto frame = ControlFrame::parse(rest, static_cast<int>(peers_.size()))) {
      rest.remove_prefix(frame->bytes.size());
      take(peer, *frame, events);
    }
  } catch (const Error&) {
    end = Link::End::connection_failed;
  }
  link.inbox = std::string(rest);
  if (end != Link::End::none) {
    link.close(end);
    std::erase(neighbours_, peer);
    if (end == Link::End::process_ended) {
      peers_[peer].has_certainly_ended |= is_local(peer);
      note_death(peer, events);
    } else {
      peers_[peer].problem = "the connection failed";
      suspect(peer);
    }
    links_changed_.notify_all();
  }
  // What several links have brought goes out together.
  if (spans_hosts_ && !std::exchange(flush_is_posted_, true)) {
    loop_.post([this] {
      const std::lock_guard flush_lock(mutex_);
      flush_is_posted_ = false;
      flush();
    });
  }
  lock.unlock();
  report(std::move(events));
}

void Overlay::report(Events events) {
  for (Event& event : events) {
    event.message ? handlers_.on_message(event.rank, std::move(*event.message))
                  : handlers_.on_gone(event.rank, event.since);
  }
}

}  // namespace collectives::detail
