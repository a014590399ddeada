#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "flight_recorder.h"
#include "tensors.h"

namespace collectives::pytorch {

class Engine;
class SignalWindow;

/// Unset for a wait that only the operation's own timeout ends.
using Deadline = std::optional<std::chrono::steady_clock::time_point>;

/// Which collective a future comes from. It keeps neither the group nor the tensors alive.
struct Origin {
  std::weak_ptr<Engine> engine;
  /// Differs between the groups that exist.
  std::uintptr_t group;
  /// Grows with each call of the group.
  std::uint64_t number;
};

/// Warns of an operation's error when the work and all its futures in Python are gone, unless one raised it.
struct ErrorReport {
  ErrorReport() = default;
  ErrorReport(const ErrorReport&) = delete;
  ErrorReport& operator=(const ErrorReport&) = delete;
  ~ErrorReport();

  /// Waits for a future that follows from the operation, and runs signal handlers meanwhile. `subscribe`
  /// attaches a callback to that future. It is called with the GIL.
  void await(const std::function<void(std::function<void()>)>& subscribe) const;

  std::weak_ptr<Engine> engine;
  std::exception_ptr error;
  bool raised = false;
};

/// An operation in flight, as PyTorch sees it. Unlike the library's Work, it can be dropped at any time.
class TorchWork final : public c10d::Work {
 public:
  /// `title` and `inputs` are for PyTorch's profiler. The future's value is the one list of `results`, or
  /// else all lists.
  TorchWork(int rank, c10d::OpType type, const char* title, std::vector<Tensors> results,
            const std::optional<Tensors>& inputs = {});
  /// Warns of an error that nobody has seen.
  ~TorchWork() override;

  bool wait(std::chrono::milliseconds timeout) override;
  Tensors result() override;
  int sourceRank() const override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;
  /// This overrides a function that PyTorch 2.13 lacks.
  bool hasFutureResult() const { return true; }  // NOLINT(readability-identifier-naming)
  std::uint64_t getSequencenumber() const override { return sequence; }
  bool is_receive() const { return opType_ == c10d::OpType::RECV || opType_ == c10d::OpType::RECVANYSOURCE; }

  /// For Python's futures, and called with the GIL. C++ code that takes the future is trusted to read it.
  std::shared_ptr<ErrorReport> error_report();

  /// Runs the future's callbacks, and then ends the waits.
  void complete(const std::exception_ptr& error);
  /// Has complete() call `notice` between the future's present callbacks and any that are attached later.
  void before_later_callbacks(std::function<void()> notice);
  /// Runs a callback that was put off in complete().
  static void run_callback(const std::function<void()>& callback);
  /// Whether this thread is inside complete(), of any work, or inside run_callback().
  static bool in_callback();

  /// Whether a wait for the operation has run out. Its caller then knows that it may never finish.
  bool is_overdue() const { return overdue_; }
  /// Whether that is so for any operation that is still in flight.
  static bool any_overdue();

  // These are set before any other thread sees the work.
  /// Lets a waiting thread move the operation along. It may return before the operation has finished.
  std::function<void(Deadline)> drive;
  std::weak_ptr<Engine> engine;
  std::optional<Origin> origin;
  std::uint64_t sequence = 0;
  flight_recorder::Ticket ticket;

  /// The peer of a transfer. For a receive from any rank it is -1 until that has finished.
  std::atomic<int> source = -1;

 private:
  /// Returns false if the deadline has passed.
  bool wait_until(Deadline deadline, SignalWindow& window);

  const char* title_;
  std::vector<Tensors> results_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::shared_ptr<ErrorReport> report_;
  std::atomic<bool> future_taken_ = false;
  std::atomic<bool> error_taken_ = false;
  std::atomic<bool> overdue_ = false;
};

using WorkPtr = c10::intrusive_ptr<TorchWork>;

}  // namespace collectives::pytorch
