#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "backends/cpu/matcher.h"
#include "base/wait.h"
#include "control/watch.h"

namespace collectives::detail {

/// A team's point-to-point transfers. A thread that waits for one moves the data itself for as long as
/// that is worth spinning for. At other times a background thread does, so transfers progress whatever
/// else the rank is doing. That thread exists only while it has had work lately.
class Messenger {
 public:
  using MakePipe = std::function<std::unique_ptr<Pipe>(int peer, Doorbell& doorbell)>;

  /// A pipe is made at the first transfer with its peer. Pipes ring `doorbell`, which is in shared memory if
  /// any of them is, and may otherwise be null.
  Messenger(Team& team, Doorbell* doorbell, MakePipe make_pipe);
  ~Messenger();

  void exchange(std::span<const Transfer> transfers, Watch& watch);
  /// A receive from any_peer needs `on_match`.
  std::shared_ptr<Completion> post(const Transfer& transfer, Milliseconds timeout,
                                   const OnMatch& on_match = {});

 private:
  class Posted;

  Matcher& matcher_for(int peer);
  void refuse_unmatched_self(std::span<const Transfer> transfers);
  Matcher& busy_matcher_for(int peer);
  void add(Request& request);
  void add_from_any(Request& receive);
  /// The ranks that a receive from any_peer waits for.
  std::vector<int> possible_senders();
  /// Steps every busy matcher and reports what finished, releasing the lock.
  bool step(std::unique_lock<std::mutex> lock);
  bool step() { return step(std::unique_lock(mutex_)); }
  /// Returns false if `until` came first. Throws if the requests failed.
  bool wait(std::span<TransferProgress> peers, Watch& watch, TimePoint until);
  bool spin(std::span<TransferProgress> peers, TimePoint until);
  bool sleep(std::span<TransferProgress> peers, Watch& watch, TimePoint until);
  void hand_to_background();
  void run_background();
  void sleep_in_background(TimePoint idle_since);

  Team& team_;
  Doorbell own_doorbell_;
  Doorbell& doorbell_;  // wakes the background thread
  MakePipe make_pipe_;
  Doorbell finished_bell_;
  // Of the exchange in progress.
  std::vector<Request> blocking_;
  std::vector<TransferProgress> blocking_peers_;  // the first few are in use
  std::vector<std::size_t> index_of_peer_;        // in blocking_peers_; stale for a rank that takes no part

  std::mutex mutex_;
  std::condition_variable background_needed_;
  std::pmr::unsynchronized_pool_resource pool_;     // a deque allocates as it goes round, however short
  std::vector<std::unique_ptr<Matcher>> matchers_;  // by peer, from the first transfer on
  std::vector<Matcher*> busy_;
  std::vector<Request*> from_any_;  // receives that have no sender yet
  std::vector<Request*> finished_;
  std::uint64_t requests_ = 0;
  int first_sender_ = 0;
  std::atomic<int> spinners_{0};
  bool stopping_ = false;
  bool background_runs_ = false;
  std::vector<int> awaited_in_background_;  // that thread's own
  std::thread background_;
  Team::Subscription subscription_;
};

}  // namespace collectives::detail
