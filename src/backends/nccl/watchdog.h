#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "backends/nccl/checker.h"
#include "backends/nccl/communicator.h"
#include "base/exit_hook.h"
#include "call/completion.h"

namespace collectives::detail {

/// A call from when it is made until it has finished on the GPU and its transfers have met their other ends.
/// Flights are reused, events and all.
struct Flight : CheckedCall {
  std::uint64_t number = 0;
  Milliseconds timeout{};
  /// Whether it lies between `start` and `end` on a stream. An empty or captured call does not.
  bool on_stream = false;
  Event start;
  Event end;
  /// The caller sets it last, and does not touch the flight again.
  std::atomic<bool> launched{false};
  /// Runs once the GPU has finished, unless the group has failed.
  std::function<void()> on_landing;
  std::shared_ptr<Completion> completion;
};

/// Follows a communicator's calls, so that the caller need not: it has transfers checked, gives each a
/// deadline from when it starts on the GPU, listens for NCCL's errors, and aborts the communicator when the
/// team fails. A thread that waits does the same work meanwhile, so it never waits for the watchdog to wake.
class Watchdog {
 public:
  /// If the process exits with status 0 and nothing left on its streams, it first flushes, for
  /// `exit_timeout`.
  Watchdog(const Cuda& cuda, int device, Team& team, NcclCommunicator& communicator,
           Milliseconds exit_timeout);
  ~Watchdog();

  // For the thread that submits, with the device current. In steady state they allocate nothing and make
  // no system call.
  Flight& prepare(const Watch& watch);
  /// Hands over the flight from prepare().
  void submit();
  std::uint64_t submitted() const noexcept { return submitted_count_; }

  /// Waits until the transfers of the flight that was submitted last can be launched. See Checker::allows().
  void await_clearance(const Flight& flight);
  /// Has `completion` finished with the flight that was submitted last, if that is still on its stream.
  bool follow_last(const std::shared_ptr<Completion>& completion);
  /// Waits until every call has finished, here and on the ranks that it sent to. A kernel can end while its
  /// data is still in NCCL's buffers, which go with the communicator or the process. Failures are logged.
  void flush(Milliseconds timeout) noexcept;

  /// From now on there may be calls that it does not see, so any death is a failure.
  void note_capture() noexcept { captured_ = true; }
  bool has_captured() const noexcept { return captured_; }

  bool has_landed(std::uint64_t number) const noexcept { return landed_count_ >= number; }
  /// Orders `stream` after a launched flight.
  void order_after(std::uint64_t number, Stream stream);
  /// Returns false if `until` comes before `done`. Throws the team's error.
  bool await(const std::function<bool()>& done, Milliseconds timeout, TimePoint until = TimePoint::max());
  /// The same in the middle of a launch, where a callback could start another. It leaves them to the thread.
  void await_launch(const std::function<bool()>& done, Milliseconds timeout);
  /// Does what can be done without waiting. Returns whether NCCL is free of errors.
  bool step(bool in_launch = false);

 private:
  class HeadWatch;

  /// The oldest flight, which is the only one whose deadline can be running.
  struct Head {
    std::uint64_t number;
    Signature call;
    Milliseconds timeout;
    bool started;
    std::vector<int> awaited;
  };

  bool wait(const std::function<bool()>& done, Milliseconds timeout, TimePoint until, bool in_launch);
  void run();
  void guard(HeadWatch& head_watch);
  std::optional<Head> head();
  bool streams_have_drained();
  // These need step_mutex_.
  void collect();
  void note_start(const Flight& flight);
  void report_hidden_failure();
  void land_finished(std::vector<std::shared_ptr<Completion>>& finished);
  bool has_started(const Flight& flight) const {
    return !flight.on_stream || cuda_.has_happened(flight.start);
  }

  void fail(const std::exception& error);
  void wake();

  const Cuda& cuda_;
  int device_;
  Team& team_;
  NcclCommunicator& communicator_;
  std::atomic<bool> captured_{false};
  std::atomic<std::uint64_t> landed_count_{0};

  // The submitting thread's.
  std::list<Flight> spare_;
  std::uint64_t submitted_count_ = 0;

  std::mutex step_mutex_;  // taken before mutex_
  std::list<Flight> flying_;
  std::uint64_t started_count_ = 0;
  Checker checker_;
  std::optional<TimePoint> broken_since_;
  std::exception_ptr error_;

  std::mutex mutex_;  // only ever held for a few instructions
  std::condition_variable woken_;
  std::list<Flight> submitted_;
  std::list<Flight> landed_;
  bool dozing_ = false;
  bool alerted_ = false;
  bool stopping_ = false;

  Team::Subscription subscription_;
  std::thread thread_;
  std::optional<ExitHook> at_exit_;
};

}  // namespace collectives::detail
