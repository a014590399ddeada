// How a rank becomes certain that one of another host has died.
//
// A reset proves nothing, since a firewall sends those too. A clean end of the stream does, but the kernel
// sends one only if the dead process had read everything, which on a control link is a matter of luck. So
// some pairs keep a second connection, a lifeline, that carries nothing but their wills.
#include "base/wire.h"
#include "control/overlay.h"
#include "control/topology.h"
#include "net/tcp_health.h"

namespace collectives::detail {
namespace {

std::string frame_of_will(const std::vector<int>& will) { return make_control_frame({}, encode(will)); }

}  // namespace

std::vector<int> Overlay::wanted_lifelines() const {
  std::vector<int> hosts(peers_.size());
  for (int rank = 0; rank < std::ssize(peers_); ++rank)
    hosts[rank] = peers_[rank].is_gone && rank != world_.rank ? -1 : world_.members[rank].host;
  return lifeline_partners(hosts, world_.rank);
}

void Overlay::open_lifeline(int peer) {
  if (peers_[peer].lifeline) return;
  peers_[peer].lifeline = std::make_unique<Link>();
  connector_.connect(peer, Connector::Purpose::lifeline);
}

bool Overlay::is_lifeline_settled(int peer) const {
  const Peer& other = peers_[peer];
  return other.will || other.is_gone || (other.lifeline && other.lifeline->is_closed());
}

void Overlay::on_lifeline(int peer, Connection connection) {
  // The probes keep it in the tables of address translators.
  close_when_cut_off(connection.fd(), std::chrono::minutes(5));
  const std::lock_guard lock(mutex_);
  Link& link = *(peers_[peer].lifeline = std::make_unique<Link>());
  link.attach(
      loop_, std::move(connection), false, [this, peer](bool) { on_lifeline_readable(peer); },
      [this, &link] {
        const std::lock_guard resume_lock(mutex_);
        link.resume();
      });
  link.send_or_spoil(frame_of_will(will_));
}

void Overlay::on_lifeline_readable(int peer) {
  const std::lock_guard lock(mutex_);
  Peer& other = peers_[peer];
  Link& link = *other.lifeline;
  Link::End end = link.receive(false);
  try {
    while (const auto frame = ControlFrame::parse(link.inbox, static_cast<int>(peers_.size()))) {
      if (!other.has_certainly_ended) other.will = WireReader(frame->body).get<std::vector<int>>();
      link.inbox.erase(0, frame->bytes.size());
    }
  } catch (const Error&) {
    end = Link::End::connection_failed;
  }
  // A rank that died before it had sent its will may have had one.
  other.has_certainly_ended |= end == Link::End::process_ended && other.will;
  if (end != Link::End::none) link.close(end);
  links_changed_.notify_all();
}

void Overlay::set_will(const std::vector<int>& will) {
  const std::lock_guard lock(mutex_);
  will_ = will;
  for (const Peer& peer : peers_) {
    if (peer.lifeline) peer.lifeline->send_or_spoil(frame_of_will(will));
  }
}

std::optional<std::vector<int>> Overlay::last_will_of(int other) {
  const std::lock_guard lock(mutex_);
  return peers_[other].has_certainly_ended ? peers_[other].will : std::nullopt;
}

bool Overlay::has_seen_end_of(int other) {
  const std::lock_guard lock(mutex_);
  return peers_[other].has_certainly_ended;
}

}  // namespace collectives::detail
