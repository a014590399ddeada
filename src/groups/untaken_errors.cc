#include "groups/untaken_errors.h"

#include "base/errors.h"
#include "groups/worker.h"

namespace collectives::detail {

void UntakenErrors::add(const std::exception_ptr& error) noexcept {
  const bool is_failure = is_the_teams(error);
  const std::lock_guard lock(mutex_);
  if (is_failure && (team_.failure_reported || (error_ && is_the_teams(error_)))) return;
  if (error_) return log(error);
  error_ = error;
  any_ = true;
  if (!at_exit_) at_exit_.emplace([this](int /*status*/) { log(take()); });
}

std::exception_ptr UntakenErrors::take() noexcept {
  const std::lock_guard lock(mutex_);
  any_ = false;
  std::exception_ptr error = std::exchange(error_, nullptr);
  return error && team_.failure_reported && is_the_teams(error) ? nullptr : error;
}

void UntakenErrors::note_taken(const std::exception_ptr& error) noexcept {
  // From a task the error has yet to get through its Work.
  if (!Worker::in_task() && is_the_teams(error)) team_.failure_reported = true;
}

bool UntakenErrors::is_the_teams(const std::exception_ptr& error) const {
  return team_.has_thrown(message_of(error));
}

void UntakenErrors::log(const std::exception_ptr& error) const noexcept {
  if (!error) return;
  team_.plane()->logger().write(
      LogLevel::error, fmt::format("a Work of {} was dropped, and nothing took its error: {}", team_.label(),
                                   message_of(error)));
}

}  // namespace collectives::detail
