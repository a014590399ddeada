#include "channels/fabric/fabric_endpoint.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "base/errors.h"
#include "base/thread.h"
#include "base/wait.h"
#include "channels/message/foreign_sockets.h"

namespace collectives::detail {
namespace {

// A reliable endpoint has no connection to report as closed. When a peer has died, the provider only refuses
// sends while it dials again and again. So a quiet channel sends probes, and a long refusal breaks it.
constexpr Milliseconds fabric_probe_interval(500);
constexpr Milliseconds longest_refusal_once_reached = std::chrono::seconds(3);
constexpr Milliseconds longest_first_refusal = std::chrono::minutes(2);

}  // namespace

class FabricEndpoint::PeerLink final : public MessageLink {
 public:
  PeerLink(FabricEndpoint& endpoint, Peer& peer) : endpoint_(endpoint), peer_(peer) {}
  ~PeerLink() override { endpoint_.release(peer_); }

  Slots slots() override {
    return {.memory = peer_.memory.mapping.data(), .count = send_slots, .bytes_each = fabric_message_bytes};
  }

  std::string address() override { return endpoint_.port_.address(); }

  void connect(std::string_view peer_address, std::uint64_t /*peer_token*/) override {
    const std::lock_guard lock(endpoint_.port_mutex_);
    peer_.address = peer_address;
    peer_.handle = endpoint_.port_.add_peer(peer_.address);
  }

  bool send(std::size_t slot, std::size_t bytes) override { return endpoint_.send(peer_, slot, bytes); }

 private:
  FabricEndpoint& endpoint_;
  Peer& peer_;
};

FabricEndpoint::FabricEndpoint(const std::string& local_address)
    : port_(local_address),
      receive_memory_(port_.register_memory(receive_slots * fabric_message_bytes)),
      wakeup_(Fd::make_private(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))) {
  if (!wakeup_) throw_errno("make an eventfd");
  if (port_.has_sockets()) close_sockets_on_exec(std::array{port_.address()});
  for (std::size_t slot = 0; slot < receive_slots; ++slot) {
    receives_[slot].slot = slot;
    unposted_receives_.push_back(slot);
  }
  thread_ = start_thread("coll-fabric", [this] { run(); });
}

FabricEndpoint::~FabricEndpoint() {
  // A peer may be waiting for an acknowledgement that closing would cancel. Sends to a dead one never finish.
  const auto is_sending = [this] {
    const std::lock_guard lock(port_mutex_);
    return !peers_.empty();
  };
  for (const TimePoint end = deadline_after(Milliseconds(200)); is_sending() && Clock::now() < end;)
    std::this_thread::sleep_for(Milliseconds(1));
  is_stopping_ = true;
  wake_thread();
  thread_.join();
  port_.close();
}

std::shared_ptr<MessageLink> FabricEndpoint::make_link(MessageChannel& channel) {
  const std::lock_guard dispatching(dispatch_mutex_);
  if (!problem_.empty()) throw Error(ErrorCode::system, problem_);
  const std::lock_guard lock(port_mutex_);
  FabricPort::Memory memory = port_.register_memory(send_slots * fabric_message_bytes);
  Peer& peer = peers_[channel.token()];
  peer.token = channel.token();
  peer.memory = std::move(memory);
  for (std::size_t slot = 0; slot < send_slots; ++slot) peer.sends[slot] = {.sender = &peer, .slot = slot};
  auto link = std::make_shared<PeerLink>(*this, peer);
  peer.channel = &channel;
  return link;
}

void FabricEndpoint::release(Peer& peer) {
  const std::lock_guard dispatching(dispatch_mutex_);
  const std::lock_guard lock(port_mutex_);
  peer.channel = nullptr;
  if (peer.unfinished_sends == 0) peers_.erase(std::uint64_t{peer.token});
}

bool FabricEndpoint::send(Peer& peer, std::size_t slot, std::size_t bytes) {
  const std::lock_guard lock(port_mutex_);
  peer.last_try = Clock::now();
  const Bytes message(peer.memory.mapping.data() + slot * fabric_message_bytes, bytes);
  if (port_.send(peer.memory, message, peer.handle, peer.sends[slot])) {
    ++peer.unfinished_sends;
    peer.refused_since.reset();
    return true;
  }
  if (!peer.refused_since) {
    peer.refused_since = next_probe_ = peer.last_try;
    wake_thread();
  }
  return false;
}

void FabricEndpoint::wake_thread() noexcept { ::eventfd_write(wakeup_.get(), 1); }

void FabricEndpoint::run() {
  try {
    // A provider without a descriptor has to be polled.
    for (Backoff backoff(cores_when(true)); !is_stopping_;) {
      std::unique_lock dispatching(dispatch_mutex_);
      const bool was_busy = dispatch();
      dispatching.unlock();
      if (was_busy) {
        backoff.reset();
      } else if (port_.descriptor() >= 0 || !backoff.pause()) {
        sleep();
      }
    }
  } catch (const std::exception& error) {
    const std::lock_guard dispatching(dispatch_mutex_);
    problem_ = error.what();
    for (auto& [token, peer] : peers_) lose(peer, problem_);
  }
}

void FabricEndpoint::sleep() {
  std::unique_lock lock(port_mutex_);
  if (!port_.prepare_to_sleep()) return;
  const bool must_poll = port_.descriptor() < 0 || !unposted_receives_.empty();
  const Milliseconds limit = must_poll ? Milliseconds(1) : time_left(next_probe_);
  lock.unlock();
  std::array<pollfd, 2> watched = {{{.fd = wakeup_.get(), .events = POLLIN, .revents = 0},
                                    {.fd = port_.descriptor(), .events = POLLIN, .revents = 0}}};
  ::poll(watched.data(), watched.size(), static_cast<int>(limit.count()));
  eventfd_t count = 0;
  if (watched[0].revents != 0) ::eventfd_read(wakeup_.get(), &count);
}

/// Returns whether anything has finished.
bool FabricEndpoint::dispatch() {
  std::unique_lock lock(port_mutex_);
  post_receives();
  port_.progress(completions_);
  const TimePoint now = Clock::now();
  const bool is_time_to_probe = now >= next_probe_;
  if (is_time_to_probe) next_probe_ = now + fabric_probe_interval;
  lock.unlock();

  // One acknowledgement and one wake-up serve a run of completions for the same channel.
  MessageChannel* unresumed = nullptr;
  for (const FabricPort::Completion& completion : completions_) {
    MessageChannel* const channel =
        completion.operation->sender == nullptr ? finish_receive(completion) : finish_send(completion);
    if (unresumed != nullptr && unresumed != channel) unresumed->resume();
    unresumed = channel;
  }
  if (unresumed != nullptr) unresumed->resume();

  if (is_time_to_probe) {
    for (auto& [token, peer] : peers_) probe(peer);
  }
  return !completions_.empty();
}

void FabricEndpoint::post_receives() {
  for (; !unposted_receives_.empty(); unposted_receives_.pop_back()) {
    const std::size_t slot = unposted_receives_.back();
    const MutableBytes room(receive_memory_.mapping.data() + slot * fabric_message_bytes,
                            fabric_message_bytes);
    if (!port_.receive(receive_memory_, room, receives_[slot])) return;
  }
}

/// Drops what is for no channel: a stranger's message, or one that outlived its channel.
MessageChannel* FabricEndpoint::finish_receive(const FabricPort::Completion& completion) {
  const std::size_t slot = completion.operation->slot;
  unposted_receives_.push_back(slot);
  const Bytes room(receive_memory_.mapping.data() + slot * fabric_message_bytes, fabric_message_bytes);
  const Bytes message = slice(room, 0, completion.received_bytes);
  const std::optional<std::uint64_t> token = MessageChannel::token_of(message);
  const auto found = token ? peers_.find(*token) : peers_.end();
  if (found == peers_.end() || found->second.channel == nullptr) return nullptr;
  found->second.channel->on_message(message);
  return found->second.channel;
}

MessageChannel* FabricEndpoint::finish_send(const FabricPort::Completion& completion) {
  Peer& peer = *static_cast<Peer*>(completion.operation->sender);
  std::unique_lock lock(port_mutex_);
  --peer.unfinished_sends;
  if (peer.channel == nullptr) {
    if (peer.unfinished_sends == 0) peers_.erase(std::uint64_t{peer.token});
    return nullptr;
  }
  const bool is_first = !std::exchange(peer.was_reached, true);
  lock.unlock();
  if (is_first && port_.has_sockets()) close_sockets_on_exec(std::array{port_.address(), peer.address});
  if (completion.error != 0)
    lose(peer, fmt::format("libfabric cannot send: {}", libfabric().fi_strerror(completion.error)));
  peer.channel->on_sent(completion.operation->slot);
  return peer.channel;
}

/// Tries a refused peer again, soon at first, and sends a quiet one an empty message.
void FabricEndpoint::probe(Peer& peer) {
  std::unique_lock lock(port_mutex_);
  if (peer.channel == nullptr || peer.is_lost) return;
  if (!peer.refused_since && Clock::now() - peer.last_try < fabric_probe_interval) return;
  lock.unlock();
  peer.channel->request_probe();
  peer.channel->resume();
  lock.lock();
  if (!peer.refused_since) return;
  const TimePoint now = Clock::now();
  const auto refusal = std::chrono::duration_cast<Milliseconds>(now - *peer.refused_since);
  const Milliseconds longest = peer.was_reached ? longest_refusal_once_reached : longest_first_refusal;
  next_probe_ = std::min(next_probe_, now + Milliseconds(1) + refusal / 8);
  lock.unlock();
  if (refusal > longest)
    lose(peer, fmt::format("libfabric has not reached the peer for {} s", longest.count() / 1000));
}

void FabricEndpoint::lose(Peer& peer, std::string_view reason) {
  if (peer.channel == nullptr) return;
  peer.is_lost = true;
  peer.channel->on_broken(reason);
  peer.channel->resume();
}

}  // namespace collectives::detail
