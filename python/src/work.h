#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "tensors.h"

namespace collectives::pytorch {

class Engine;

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

  std::exception_ptr error;
  bool raised = false;
};

/// An operation in flight, as PyTorch sees it. Unlike the library's Work, it can be dropped at any time.
class TorchWork final : public c10d::Work {
 public:
  /// `title` is for PyTorch's profiler. The future's value is the one list of `results`, or else all lists.
  TorchWork(int rank, c10d::OpType type, const char* title, std::vector<Tensors> results);
  /// Warns of an error that nobody has seen.
  ~TorchWork() override;

  bool wait(std::chrono::milliseconds timeout) override;
  Tensors result() override;
  int sourceRank() const override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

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
  std::optional<int> source;
  std::optional<Origin> origin;

 private:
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
