#include "groups/work.h"

#include <collectives/work.h>

#include "base/errors.h"

namespace collectives {
namespace detail {
namespace {

void refuse_in_child(const Operation& operation) {
  if (operation.group->in_forked_child()) throw_invalid("a forked child cannot use its parent's Work");
}

bool await_end(Operation& operation, TimePoint until) {
  return operation.completion->is_calling_back() || operation.completion->wait_until(until);
}

void await_end(Operation& operation) {
  // Even if it has finished, as a small send has before it is received.
  if (operation.placed && !operation.was_waited_for.exchange(true))
    operation.group->placement()->note_waiting(*operation.placed);
  await_end(operation, deadline_after(no_timeout));
}

UntakenErrors& errors_like(const std::exception_ptr& error, const Operation& operation) {
  const bool is_devices =
      operation.device_group && operation.device_group->untaken_errors().is_the_teams(error);
  return (is_devices ? operation.device_group : operation.group)->untaken_errors();
}

void rethrow_error(Operation& operation) {
  const std::exception_ptr& error = operation.completion->error();
  if (!error) return;
  operation.error_taken = true;
  errors_like(error, operation).note_taken(error);
  std::rethrow_exception(error);
}

void drop_operation(std::shared_ptr<Operation>& operation) noexcept {
  if (!operation) return;
  if (operation->group->in_forked_child()) return abandon(std::move(operation));
  await_end(*operation);
  const std::exception_ptr& error = operation->completion->error();
  if (!error) return;
  UntakenErrors& untaken = errors_like(error, *operation);
  operation->error_taken ? untaken.note_taken(error) : untaken.add(error);
}

}  // namespace
}  // namespace detail

Work::Work(std::shared_ptr<detail::Operation> operation) noexcept : operation_(std::move(operation)) {}

Work& Work::operator=(Work&& other) noexcept {
  if (this != &other) {
    detail::drop_operation(operation_);
    operation_ = std::move(other.operation_);
  }
  return *this;
}

Work::~Work() { detail::drop_operation(operation_); }

void Work::wait() {
  if (!operation_) return;
  detail::refuse_in_child(*operation_);
  detail::await_end(*operation_);
  detail::rethrow_error(*operation_);
}

void Work::wait(Stream stream) {
  if (!operation_) return;
  detail::refuse_in_child(*operation_);
  if (operation_->completion->is_calling_back() || !operation_->completion->order_before(stream)) wait();
}

bool Work::wait_for(std::chrono::nanoseconds duration) {
  if (!operation_) return true;
  detail::refuse_in_child(*operation_);
  const auto bounded = std::clamp<std::chrono::nanoseconds>(duration, {}, detail::longest_timeout);
  if (!detail::await_end(*operation_, detail::Clock::now() + bounded)) return false;
  detail::rethrow_error(*operation_);
  return true;
}

bool Work::test() { return wait_for({}); }

void Work::on_completion(std::function<void(std::exception_ptr)> callback) {
  if (!callback) detail::throw_invalid("the completion callback is empty");
  if (!operation_) {
    detail::Completion finished;
    finished.finish();
    return finished.on_finish(std::move(callback));
  }
  detail::refuse_in_child(*operation_);
  operation_->error_taken = true;
  operation_->completion->on_finish([group = operation_->group.get(),
                                     logger = operation_->group->team().plane()->logger(),
                                     callback = std::move(callback)](const std::exception_ptr& error) {
    const detail::InCallback in_callback(group);
    try {
      callback(error);
    } catch (...) {
      logger.write(LogLevel::error,
                   "a completion callback threw: " + detail::message_of(std::current_exception()));
    }
  });
}

}  // namespace collectives
