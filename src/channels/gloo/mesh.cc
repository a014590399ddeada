#include "channels/gloo/mesh.h"

#include "base/hash.h"
#include "base/wait.h"
#include "channels/tuning.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

/// A socket to each peer, indexed by rank. The higher rank dials.
std::vector<Fd> connect_sockets(std::span<const int> peers, std::uint64_t topic, Watch& watch) {
  Team& team = watch.team();
  std::vector<Fd> sockets(static_cast<std::size_t>(team.size()));
  for (const int peer : peers) {
    if (peer < team.rank()) sockets[peer] = team.dial(peer, topic, watch);
  }
  for (const int peer : peers) {
    if (peer > team.rank()) sockets[peer] = team.receive(peer, topic, watch).fd;
  }
  return sockets;
}

}  // namespace

Mesh::Mesh(std::span<const int> peers, Watch& watch)
    : sockets_(connect_sockets(peers, hash_text("collectives socket"), watch)),
      transfer_sockets_(connect_sockets(peers, hash_text("transfers socket"), watch)),
      gloo_(peers, watch),
      queue_(gloo_, watch.team()),
      traffic_(watch.team().traffic()) {}

void Mesh::send(int peer, Bytes bytes) {
  traffic_.network_bytes += bytes.size();
  note({peer, {const_cast<std::byte*>(bytes.data()), bytes.size()}, true});  // Gloo takes no const pointer
}

void Mesh::receive(int peer, MutableBytes bytes) { note({peer, bytes, false}); }

void Mesh::note(const Move& move) {
  if (!move.rest.empty()) (move.rest.size() <= eager_bytes ? small_ : large_).push_back(move);
}

template <class Enough>
void Mesh::pump(Watch& watch, Enough enough) {
  // A system call is its own pause, and the peer may need this core to answer.
  for (Backoff backoff(true); !enough();) {
    if (try_small_moves(watch)) {
      backoff = Backoff(true);
      watch.progressed();
    } else if (!backoff.pause()) {
      sleep(watch);
    }
  }
}

bool Mesh::try_small_moves(Watch& watch) {
  bool moved = false;
  blocked_.clear();
  for (Move& move : small_) {
    const pollfd lane{.fd = sockets_[move.peer].get(),
                      .events = move.is_send ? short{POLLOUT} : short{POLLIN},
                      .revents = 0};
    const auto same_lane = [&](const pollfd& other) {
      return other.fd == lane.fd && other.events == lane.events;
    };
    if (std::ranges::any_of(blocked_, same_lane)) continue;  // an earlier move is still using it
    const std::span<char> rest(reinterpret_cast<char*>(move.rest.data()), move.rest.size());
    try {
      const std::size_t bytes =
          move.is_send ? write_some(lane.fd, {rest.data(), rest.size()}) : read_some(lane.fd, rest);
      move.rest = move.rest.subspan(bytes);
      moved |= bytes != 0;
    } catch (const Error& error) {
      watch.link_broke(move.peer, error.what());
    }
    if (!move.rest.empty()) blocked_.push_back(lane);
  }
  std::erase_if(small_, [](const Move& move) { return move.rest.empty(); });
  return moved;
}

void Mesh::sleep(Watch& watch) {
  std::vector<int> awaited;
  for (const Move& move : small_) {
    if (std::ranges::count(awaited, move.peer) == 0) awaited.push_back(move.peer);
  }
  ::poll(blocked_.data(), blocked_.size(), static_cast<int>(watch.poll(awaited).count()));
}

void Mesh::flush(Watch& watch) {
  if (small_.empty() && large_.empty()) return;
  ++traffic_.network_rounds;
  try {
    try {
      // Receives first: Gloo sends nothing until it has heard that the receive is there.
      for (const bool sends : {false, true}) {
        for (const Move& move : large_) {
          if (move.is_send == sends) queue_.post(move.peer, 0, move.rest, move.is_send);
        }
      }
      large_.clear();
      pump(watch, [this] { return small_.empty(); });
      while (!queue_.empty()) {
        if (queue_.wait_next() != 0) {
          watch.progressed();
        } else {
          watch.poll(queue_.next_peer());
        }
      }
    } catch (const BrokenLink& broken) {
      watch.link_broke(broken.peer, broken.what());
    }
  } catch (...) {
    queue_.cancel();
    throw;
  }
}

void Mesh::pass_on(std::vector<std::byte>& bytes, std::size_t length, int to, int from, Watch& watch) {
  ++traffic_.network_rounds;
  traffic_.network_bytes += length;
  std::uint64_t incoming = 0;
  const std::uint64_t outgoing = length - sizeof incoming;
  std::memcpy(bytes.data(), &outgoing, sizeof outgoing);
  small_.push_back({to, std::span(bytes).first(length), true});
  small_.push_back({from, std::as_writable_bytes(std::span(&incoming, 1)), false});
  pump(watch, [this] { return std::ranges::all_of(small_, &Move::is_send); });
  // The send may be unfinished, so `bytes` cannot grow yet.
  if (inbox_.size() < incoming) inbox_.resize(incoming);
  const MutableBytes received = std::span(inbox_).first(incoming);
  small_.push_back({from, received, false});
  pump(watch, [this] { return small_.empty(); });
  bytes.insert(bytes.end(), received.begin(), received.end());
}

}  // namespace collectives::detail
