#include "channels/gloo/gloo_context.h"

#include <sched.h>

#include <future>

#include "base/thread.h"
#include "channels/gloo/gloo_connect.h"
#include "channels/gloo/gloo_library.h"
#include "channels/tuning.h"

namespace collectives::detail {
namespace {

/// Gloo has no way to say "none", and multiplies some timeouts by five.
constexpr Milliseconds never = longest_timeout / 10;

/// Gloo's thread spins on a connection's lock. If it woke and took the core from a caller that held the lock,
/// both would stall for a time slice: an allreduce of 512 KiB took 6 ms, not 0.3. A batch thread does not
/// take the core when it wakes. Gloo's inherits that policy, and blocked signals, from the thread that starts
/// it.
std::shared_ptr<gloo::transport::Device> make_device(const gloo::transport::tcp::attr& address) {
  std::packaged_task<std::shared_ptr<gloo::transport::Device>()> make([&] {
    const sched_param none{};
    if (::sched_getscheduler(0) == SCHED_OTHER) ::sched_setscheduler(0, SCHED_BATCH, &none);
    return gloo::transport::tcp::CreateDevice(address);
  });
  auto device = make.get_future();
  start_thread("coll-gloo", [&] { make(); }).join();
  return device.get();
}

}  // namespace

GlooContext::GlooContext(std::span<const int> peers, Watch& watch) : peers_(peers.begin(), peers.end()) {
  if (peers_.empty()) return;
  const Team& team = watch.team();
  // Left to itself Gloo would bind whatever the host's name resolves to.
  gloo::transport::tcp::attr address;
  address.hostname = team.member(team.rank()).addresses.front();
  device_ = make_device(address);
  const auto context = device_->createContext(team.rank(), team.size());
  // The connections end with this object, even if connect_pairs() keeps the context.
  context_.reset(context.get(), [context](auto*) {
    for (int peer = 0; peer < context->size; ++peer) context->getPair(peer).reset();
  });
  context_->setTimeout(never);
  connect_pairs(context, peers_, watch);
}

GlooContext::~GlooContext() = default;

void GlooContext::close() noexcept {
  for (const int peer : peers_) context_->getPair(peer)->close();
}

GlooQueue::GlooQueue(GlooContext& context, Team& team)
    : context_(context), subscription_(team.subscribe([this] { interrupt(); }, true)) {}

GlooQueue::~GlooQueue() { cancel(); }

void GlooQueue::post(int peer, std::uint64_t slot, MutableBytes bytes, bool is_send) {
  const SigpipeGuard guard;
  for (std::size_t offset = 0; offset < bytes.size(); offset += network_chunk_bytes) {
    const MutableBytes piece = slice(bytes, offset, network_chunk_bytes);
    auto owner = context_.context_->createUnboundBuffer(piece.data(), piece.size());
    try {
      is_send ? owner->send(peer, slot) : owner->recv(peer, slot);
    } catch (const std::exception& error) {
      throw BrokenLink(peer, error.what());
    }
    const std::lock_guard lock(mutex_);
    pieces_.push_back({std::move(owner), peer, is_send});
  }
}

bool GlooQueue::empty() {
  const std::lock_guard lock(mutex_);
  return pieces_.empty();
}

int GlooQueue::next_peer() {
  const std::lock_guard lock(mutex_);
  return pieces_.front().peer;
}

std::size_t GlooQueue::wait_next() {
  std::unique_lock lock(mutex_);
  const Piece& piece = pieces_.front();  // a deque keeps it in place while others are added
  lock.unlock();
  try {
    if (!(piece.is_send ? piece.buffer->waitSend(never) : piece.buffer->waitRecv(never))) return 0;
  } catch (const std::exception& error) {
    throw BrokenLink(piece.peer, error.what());
  }
  const std::size_t bytes = piece.buffer->size;
  lock.lock();
  const Piece finished = std::move(pieces_.front());
  pieces_.pop_front();
  lock.unlock();
  return bytes;
}

void GlooQueue::interrupt() noexcept {
  const std::lock_guard lock(mutex_);
  if (pieces_.empty()) return;
  const Piece& piece = pieces_.front();
  piece.is_send ? piece.buffer->abortWaitSend() : piece.buffer->abortWaitRecv();
}

void GlooQueue::cancel() noexcept {
  if (empty()) return;
  context_.close();
  const std::lock_guard lock(mutex_);
  pieces_.clear();
}

}  // namespace collectives::detail
