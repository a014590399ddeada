#include "control/doorman.h"

#include <sys/socket.h>

#include "base/text.h"
#include "base/wire.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

/// A rank greets as soon as it has connected, so only strangers come near these.
constexpr auto longest_silence = std::chrono::seconds(60);
constexpr std::size_t most_strangers = 64;

}  // namespace

Doorman::Doorman(EventLoop& loop, const Admission& world, Handler admit)
    : loop_(loop),
      world_(world),
      admit_(std::move(admit)),
      doors_{Door{world.tcp_listener.get()}, Door{world.local_listener.get()}} {
  world.secret.copy(greeting_.secret.data(), greeting_.secret.size());
  greeting_.rank = world.rank;
  for (Door& door : doors_) door.watcher.emplace(loop, door.listener).once_readable([&] { accept(door); });
}

Fd Doorman::dial(int rank, bool local, Purpose purpose, TimePoint deadline) const {
  const Member& peer = world_.members[rank];
  Fd socket = local ? connect_local(peer.local_socket, deadline)
                    : connect_tcp(peer.addresses.front(), peer.port, deadline);
  Greeting greeting = greeting_;
  greeting.purpose = purpose;
  write_all(socket.get(), encode(greeting), deadline);
  return socket;
}

void Doorman::accept(Door& door) {
  try {
    while (Fd socket = accept_connection(door.listener)) {
      if (visitors_.size() >= most_strangers + 4 * world_.members.size()) visitors_.pop_front();
      visitors_.emplace_back(std::move(socket), Clock::now());
      listen_to(std::prev(visitors_.end()));
    }
    door.watcher->once_readable([this, &door] { accept(door); });
  } catch (const Error&) {
    door.blocked = true;
  }
}

void Doorman::listen_to(std::list<Visitor>::iterator visitor) {
  // Reads no further than the greeting: what follows belongs to the connection's new owner.
  char* rest = reinterpret_cast<char*>(&visitor->greeting) + visitor->received;
  const ssize_t got = ::recv(visitor->socket.get(), rest, sizeof(Greeting) - visitor->received, MSG_DONTWAIT);
  const bool ended = got == 0 || (got < 0 && errno != EAGAIN);
  if (got > 0) visitor->received += static_cast<std::size_t>(got);
  if (!ended && visitor->received < sizeof(Greeting)) {
    if (!visitor->watcher) visitor->watcher.emplace(loop_, visitor->socket.get());
    return visitor->watcher->once_readable([this, visitor] { listen_to(visitor); });
  }
  visitor->watcher.reset();
  const Greeting greeting = visitor->greeting;
  Fd socket = std::move(visitor->socket);
  visitors_.erase(visitor);
  if (!ended && greeting.rank >= 0 && greeting.rank < std::ssize(world_.members) &&
      same_secret({greeting.secret.data(), greeting.secret.size()},
                  {greeting_.secret.data(), greeting_.secret.size()})) {
    admit_(static_cast<int>(greeting.rank), greeting.purpose, std::move(socket));
  }
}

void Doorman::tidy() {
  const TimePoint now = Clock::now();
  while (!visitors_.empty() && now - visitors_.front().arrived > longest_silence) visitors_.pop_front();
  for (Door& door : doors_) {
    if (std::exchange(door.blocked, false)) accept(door);
  }
}

}  // namespace collectives::detail
