// NCCL compares nothing, so the ranks send each other their signatures over the control plane, in batches.
#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <vector>

#include "rendezvous/control/watch.h"

namespace collectives::detail {

/// A call as its peers must see it.
struct CheckedCall {
  Signature call;
  std::vector<std::size_t> in_counts;
  std::vector<std::size_t> out_counts;
  /// One signature for each transfer with another rank.
  std::vector<Signature> transfers;
  /// How many of its signatures have not been matched yet.
  std::atomic<std::size_t> unchecked{0};
};

/// For one thread at a time. It never waits.
class Checker {
 public:
  /// A collective that the ranks disagree on.
  struct Dispute {
    Signature call;
    std::vector<std::size_t> in_counts;
    std::vector<std::size_t> out_counts;
  };

  explicit Checker(Team& team);

  /// The call must stay where it is until nothing of it is unchecked.
  void add(CheckedCall& call);
  /// Sends what was added, and compares what has come. Transfers that differ fail the team.
  void step();
  /// The ranks that have not yet made the oldest unchecked call, which this must be.
  std::vector<int> awaited_by(const CheckedCall& call) const;

  const std::optional<Dispute>& dispute() const noexcept { return dispute_; }
  /// Every rank finds the same dispute. They tell each other the details, and the team fails.
  [[noreturn]] static void settle(const Dispute& dispute, Watch& watch);

 private:
  /// The transfers in one direction between this rank and another.
  struct Route {
    std::deque<std::pair<CheckedCall*, Signature>> mine;
    std::deque<Signature> theirs;
  };
  struct Peer {
    std::vector<Signature> outbox;
    std::deque<Signature> collectives;
    Route to;
    Route from;
  };

  void compare_collectives();
  void compare_transfers(int peer, Route& route);

  Team& team_;
  std::vector<int> others_;
  std::vector<Peer> peers_;
  std::deque<CheckedCall*> collectives_;
  std::optional<Dispute> dispute_;
};

}  // namespace collectives::detail
