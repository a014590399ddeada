#pragma once

#include <poll.h>

#include <span>
#include <vector>

#include "channels/gloo/gloo_context.h"

namespace collectives::detail {

/// A rank's network connections to the peers that it shares no memory with. Bulk data goes over Gloo.
/// Signatures and small messages go over plain sockets on the caller's thread, because Gloo's hand-off
/// to its own thread costs several times a round trip. Ranks here are the team's.
class Mesh {
 public:
  Mesh(std::span<const int> peers, Watch& watch);

  /// These only take note. Both ends must give the same sizes in the same order.
  void send(int peer, Bytes bytes);
  void receive(int peer, MutableBytes bytes);
  /// Moves all that was noted, together.
  void flush(Watch& watch);

  /// Sends the start of `bytes` and appends what `from` sends likewise, whatever its size. The first
  /// eight bytes are for the length.
  void pass_on(std::vector<std::byte>& bytes, std::size_t length, int to, int from, Watch& watch);

  GlooContext& gloo() noexcept { return gloo_; }
  /// The socket for point-to-point transfers, which the mesh does not use itself.
  Fd take_transfer_socket(int peer) noexcept { return std::move(transfer_sockets_[peer]); }

 private:
  struct Move {
    int peer;
    MutableBytes rest;
    bool is_send;
  };

  void note(const Move& move);
  /// Works on the small moves until `enough` says so.
  template <class Enough>
  void pump(Watch& watch, Enough enough);
  bool try_small_moves(Watch& watch);
  void sleep(Watch& watch);

  std::vector<Fd> sockets_;
  std::vector<Fd> transfer_sockets_;
  GlooContext gloo_;
  GlooQueue queue_;
  std::vector<Move> small_;
  std::vector<Move> large_;
  std::vector<pollfd> blocked_;
  std::vector<std::byte> inbox_;
  Traffic& traffic_;
};

}  // namespace collectives::detail
