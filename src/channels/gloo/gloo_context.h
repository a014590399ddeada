// The Gloo library's TCP transport, behind the rules that make it safe to use:
// - A message longer than its receive ends the process, so both ends must already agree on its size.
// - A wait that times out breaks every connection, so waits get no timeout. The control plane
//   interrupts them at every tick instead.
// - A receive stays posted after its wait is given up, so the connections are closed before its memory
//   is let go.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>

#include "base/memory.h"
#include "channels/gloo/gloo_names.h"
#include "control/watch.h"

namespace collectives::detail {

/// A connection to `peer` failed.
struct BrokenLink : std::runtime_error {
  BrokenLink(int other, const char* what) : std::runtime_error(what), peer(other) {}

  int peer;
};

/// Connections to some of a team's ranks.
class GlooContext {
 public:
  /// Each of `peers` must list this rank in turn.
  GlooContext(std::span<const int> peers, Watch& watch);
  ~GlooContext();

  /// Breaks every connection, from any thread. After it Gloo touches no message's memory.
  void close() noexcept;

 private:
  friend class GlooQueue;

  std::vector<int> peers_;
  std::shared_ptr<gloo::transport::Device> device_;
  std::shared_ptr<gloo::transport::Context> context_;
};

/// Messages in flight, waited for in the order posted. They all progress meanwhile, on Gloo's thread.
/// One thread may post while another waits. Failures throw BrokenLink.
class GlooQueue {
 public:
  GlooQueue(GlooContext& context, Team& team);
  ~GlooQueue();

  /// A send meets the receive that has the same `slot`, in order. Large ones go in several pieces.
  void post(int peer, std::uint64_t slot, MutableBytes bytes, bool is_send);
  bool empty();
  int next_peer();
  /// Waits for the oldest piece and returns its size, or 0 if the wait was interrupted.
  std::size_t wait_next();
  void interrupt() noexcept;
  /// Closes the context if anything is in flight, and forgets it. Nobody may be waiting.
  void cancel() noexcept;

 private:
  struct Piece {
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
    int peer;
    bool is_send;
  };

  GlooContext& context_;
  std::mutex mutex_;
  std::deque<Piece> pieces_;
  Team::Subscription subscription_;
};

}  // namespace collectives::detail
