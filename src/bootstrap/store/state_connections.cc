// Which connections a store keeps. A world may have more ranks than the store's process has descriptors.
#include <algorithm>

#include "bootstrap/store/state.h"

namespace collectives::detail {

bool StoreState::make_room(TimePoint now, bool descriptors_are_short) {
  if (unauthenticated_.size() >= limits_.unauthenticated) return evict_unauthenticated(now);
  return !descriptors_are_short || evict_unauthenticated(now) || close_idle() || shed_waiter(now);
}

ClientId StoreState::connect(TimePoint now) {
  const ClientId client = ++counters_.connections;
  Session& session = sessions_[client];
  set_due(client, session, now + stall_limit);
  set_silent_since(client, now);
  return client;
}

void StoreState::set_silent_since(ClientId client, TimePoint time) {
  if (!is_connected(client)) return;
  Session& session = sessions_.at(client);
  if (session.phase != Phase::unauthenticated) return;
  unauthenticated_.erase({session.deadline, client});
  session.deadline = time + handshake_grace;
  unauthenticated_.emplace(session.deadline, client);
}

void StoreState::reply_sent(ClientId client, TimePoint now) {
  if (!is_connected(client)) return;
  Session& session = sessions_.at(client);
  if (session.phase != Phase::ready) return;
  // A client keeps a new connection for its first request, or it might never be served.
  if (session.has_asked) idle_.emplace(session.watched, client);
  if (!session.watched) set_due(client, session, now + stall_limit);
}

void StoreState::handshake_failed(ClientId client, bool wrong_secret) {
  if (!is_connected(client)) return;
  saw_wrong_secret_ = saw_wrong_secret_ || wrong_secret;
  refuse(client);
}

void StoreState::disconnect(ClientId client) {
  if (is_connected(client)) forget(client);
}

bool StoreState::is_connected(ClientId client) const {
  const auto found = sessions_.find(client);
  return found != sessions_.end() && !found->second.parked;
}

bool StoreState::evict_unauthenticated(TimePoint now) {
  if (unauthenticated_.empty() || unauthenticated_.begin()->first > now) return false;
  refuse(unauthenticated_.begin()->second);
  return true;
}

bool StoreState::close_idle() {
  if (idle_.empty()) return false;
  close(idle_.begin()->second, nullptr);
  return true;
}

/// The newest goes, so that the same few clients come and go while the rest stay connected.
bool StoreState::shed_waiter(TimePoint now) {
  if (waiting_.empty()) return false;
  const ClientId client = *waiting_.rbegin();
  Session& session = sessions_.at(client);
  ++counters_.deferrals;
  Frame later = std::make_shared<const std::string>(make_frame(Reply::later));
  if (session.phase != Phase::rendezvous || !parked_.emplace(session.claim_id, client).second) {
    close(client, std::move(later));
    return true;
  }
  waiting_.erase(client);
  session.parked = true;
  session.back_by = now + stall_limit;
  set_due(client, session, std::min(session.deadline, session.back_by));
  actions_.push_back({.client = client, .send = std::move(later), .close = true});
  return true;
}

void StoreState::close(ClientId client, Frame last_frame) {
  forget(client);
  actions_.push_back({.client = client, .send = std::move(last_frame), .close = true});
}

void StoreState::forget(ClientId client) {
  Session& session = sessions_.at(client);
  stop_waiting(client, session);
  take_input(session);
  applications_.erase(client);
  idle_.erase({session.watched, client});
  if (session.parked) parked_.erase(session.claim_id);
  sessions_.erase(client);
}

}  // namespace collectives::detail
