// Sends and receives on NCCL are compared over the control plane, since neither end may wait for the other to
// be called. Instead the end that comes second is not launched if the two differ, and a lone end moves
// nothing.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <vector>

#include "control/watch.h"

namespace collectives::detail {

/// A call as its peers must see it.
struct CheckedCall {
  Signature call;
  /// One signature for each transfer with another rank.
  std::vector<Signature> transfers;
  bool captured = false;
  /// How many of them have not been matched yet.
  std::atomic<std::size_t> unchecked{0};
};

/// Compares a team's transfers, and keeps the members told of what has finished here. It is for one thread at
/// a time, and never waits.
class Checker {
 public:
  explicit Checker(Team& team);

  /// The call must stay where it is until nothing of it is unchecked.
  void add(CheckedCall& call);
  /// Compares what has come, and sends what was added. Transfers that differ fail the team.
  void step();
  /// Whether the transfers that were added last can be launched, after a step().
  bool allows(std::span<const Signature> transfers) const;
  /// The ranks that have not yet made the oldest unchecked call, which this must be.
  std::vector<int> awaited_by(const CheckedCall& call) const;

  /// How far a call has come on the GPU. Each call is noted once at each stage, in order.
  enum Stage { started, finished };
  void advance(Stage stage, const CheckedCall& call);
  /// Asks the members to say at once what has finished on their side.
  void ask_for_receipts();
  /// The members that have not reached that stage in taking in what this rank's finished calls sent.
  std::vector<int> receivers_before(Stage stage) const;

 private:
  struct Note {
    enum Kind : std::uint64_t {
      transfer,  ///< `count` is 1 if it is captured.
      seen,  ///< `count` of the reader's receives have been seen, so no send that differs will be launched.
      receipt,  ///< `count` collectives have finished, and `receives` from the reader are at each stage.
      leaving,  ///< The writer waits for receipts.
    };
    Kind kind;
    Signature call{};
    std::uint64_t count = 0;
    std::array<std::uint64_t, 2> receives{};

    friend bool operator==(const Note&, const Note&) = default;
  };
  /// The transfers in one direction between this rank and another.
  struct Route {
    std::deque<std::pair<CheckedCall*, Signature>> mine;
    std::deque<Note> theirs;
    std::uint64_t own_count = 0;
    std::uint64_t their_count = 0;
    /// How many of the receives the sender has said that it has seen.
    std::uint64_t seen_count = 0;
    /// Whether the peer has made a transfer that is not empty, for which NCCL connects the two.
    bool connected = false;
  };
  struct Peer {
    std::vector<Note> outbox;
    bool must_wake = false;
    Route to;
    Route from;
    Note receipt{Note::receipt};  // for it
    Note told{Note::receipt};
    Note heard{Note::receipt};
    bool leaving = false;
  };

  void read(Peer& peer, const Note& note);
  void compare(int peer, Route& route);
  void answer(int rank, bool receipts_are_due, std::map<std::string, std::vector<int>>& without_links);

  Team& team_;
  std::vector<int> others_;
  std::vector<Peer> peers_;
  TimePoint next_receipts_{};
};

}  // namespace collectives::detail
