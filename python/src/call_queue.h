#pragma once

#include <collectives/group.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "errors.h"
#include "operations.h"
#include "work.h"

namespace collectives::pytorch {

/// Makes a group's collectives one at a time, in the order in which any threads submit them. A call runs on
/// a thread that would otherwise wait for it, if there is one, and else on the queue's own.
///
/// A callback runs at once on a rank whose call has finished, and later on another. The calls that it makes
/// must take the same place on both: the place where it was attached. So a callback is an entry of the queue
/// too. Its calls go in front of it, and nothing behind it starts until it has returned.
///
/// The queue is not told of callbacks that C++ code attaches. One that was attached before the next call was
/// submitted runs in the turn of its own call, as do the calls that it makes. One that was attached after
/// that runs outside the turn, and its calls join the end of the queue.
///
/// Callbacks of two groups may each wait for a call on the other's group. The one that was attached first
/// passes the other, unless calls are queued behind that. Any deadlock that is left ends with the timeout.
class CallQueue {
 public:
  struct Callback;

  CallQueue(const ProcessGroup& group, GlobalRanks global_ranks)
      : group_(group), global_ranks_(std::move(global_ranks)) {}

  /// Makes the call on this thread, unless others are ahead of it.
  bool try_call(const Call& call, const CallOptions& options);
  void submit(Call call, const CallOptions& options, WorkPtr work);
  /// Makes the calls up to `work`'s, unless another thread is at it.
  void help(TorchWork& work);
  /// Tells the queue's own thread that nobody is coming to help with what is queued.
  void hurry();

  /// Takes `run`, a callback that follows from the call with number `owner`, and calls it when all that is in
  /// the queue now has ended. Returns null, and leaves `run` alone, if the queue is closed.
  std::shared_ptr<Callback> add_callback(std::uint64_t owner, std::function<void()>& run);
  /// Says that the callback's future has completed, so that it need not wait for the calls in front of it.
  void note_ready(const std::shared_ptr<Callback>& callback);
  /// Returns false if the deadline comes before the callbacks of `owner` have returned.
  bool wait_for_callbacks(std::uint64_t owner, std::chrono::steady_clock::time_point deadline);

  bool busy();
  std::optional<Error> failure();
  void abort(const Abort& how);
  /// Refuses further calls, aborts those that are not done by the deadline, and leaves the group.
  void close(Deadline deadline);

 private:
  struct Entry {
    Call call;
    CallOptions options;
    WorkPtr work;
    /// When the queue's own thread may take it.
    std::chrono::steady_clock::time_point due{};
    /// If this is set, the entry is no call.
    std::shared_ptr<Callback> callback{};
  };
  using Entries = std::list<Entry>;

  bool idle() const { return runner_ == std::thread::id() && entries_.empty(); }
  bool can_start_first() const;
  /// The innermost callback that this thread is running, or null.
  Callback* current_callback() const;
  /// Where an entry from this thread goes, if the thread is in none of this queue's callbacks.
  Entries::iterator end_for_this_thread();
  std::exception_ptr attempt(const Call& call, const CallOptions& options) noexcept;
  /// Takes the turn, and runs `body` without the lock.
  template <class Body>
  void in_turn(std::unique_lock<std::mutex>& lock, const Body& body);
  void run_first(std::unique_lock<std::mutex>& lock);
  void run_callback(std::unique_lock<std::mutex>& lock, Callback& callback);
  void end_turn_early();
  void serve();
  bool has_ready_callback();
  void wake_callback_thread();
  void serve_callbacks();
  /// The first call that waits while a callback runs and no call does, or null.
  const Entry* blocked_call() const;
  void fail_queued_calls(std::unique_lock<std::mutex>& lock, const std::string& reason);
  void watch();

  std::optional<ProcessGroup> group_;
  GlobalRanks global_ranks_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Entries entries_;
  std::thread::id runner_;       // the thread whose turn it is
  int depth_ = 0;                // how many calls of that thread are inside one another
  TorchWork* latest_ = nullptr;  // the last that was queued, until it has finished
  bool closed_ = false;
  bool napping_ = false;  // whether the queue's own thread is going to wake by itself
  /// The second goes on with the calls while the first is in a callback, which may wait for one of them.
  std::array<std::thread, 2> threads_;

  std::deque<std::shared_ptr<Callback>> ready_;  // some may have started since
  std::vector<Callback*> running_;
  std::unordered_map<std::uint64_t, int> unfinished_callbacks_;  // by owner
  std::condition_variable callbacks_changed_;
  /// Runs ready callbacks while a call in front of them is under way. If one of them waits for a call of its
  /// own, the other threads work their way up to that.
  std::thread callback_thread_;

  /// Grows when a call or a callback ends.
  std::atomic<std::uint64_t> progress_ = 0;
  std::atomic<bool> in_call_ = false;
  bool aborted_ = false;
  /// Set once a callback has blocked a call for too long. Every later call fails with it.
  std::exception_ptr failure_;
  std::condition_variable left_group_;
  /// A thread of its own, because each of the others may be stuck in a callback.
  std::thread watchdog_;
};

}  // namespace collectives::pytorch
