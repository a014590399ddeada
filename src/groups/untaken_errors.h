#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <optional>

#include "base/exit_hook.h"
#include "control/team.h"

namespace collectives::detail {

/// Keeps the error of a Work that was dropped without it being taken, for the group's next call. What is
/// still here when the group is dropped or the process exits is logged. Any thread may use it.
class UntakenErrors {
 public:
  explicit UntakenErrors(Team& team) noexcept : team_(team) {}
  ~UntakenErrors() { log(take()); }

  bool any() const noexcept { return any_.load(std::memory_order_relaxed); }
  /// Only one is kept, so a further one is logged at once.
  void add(const std::exception_ptr& error) noexcept;
  /// Null if there is none.
  std::exception_ptr take() noexcept;
  /// The application has had `error`. A team's failure ends many operations, and need be told only once.
  void note_taken(const std::exception_ptr& error) noexcept;
  bool is_the_teams(const std::exception_ptr& error) const;

 private:
  void log(const std::exception_ptr& error) const noexcept;

  Team& team_;
  std::atomic<bool> any_{false};
  std::mutex mutex_;
  std::exception_ptr error_;
  std::optional<ExitHook> at_exit_;
};

}  // namespace collectives::detail
