#include "work.h"

#include <future>

#include "engine.h"
#include "errors.h"
#include "interpreter.h"
#include "lazy_tensors.h"

namespace collectives::pytorch {
namespace {

thread_local const TorchWork* completing = nullptr;
thread_local int running_callbacks = 0;
std::atomic<int> overdue_works = 0;

}  // namespace

ErrorReport::~ErrorReport() {
  if (!error || raised) return;
  TORCH_WARN_ONCE("an operation that nobody waited for has failed: ", text_of(error));
}

void ErrorReport::await(const std::function<void(std::function<void()>)>& subscribe) const {
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> outcome = done->get_future();
  const std::shared_ptr<Engine> alive = engine.lock();
  if (alive) alive->refuse_in_handler();
  subscribe([done] { done->set_value(); });
  const WithoutGil released;
  SignalWindow::open(alive.get(), [&](SignalWindow& window) {
    while (outcome.wait_for(SignalWindow::period) == std::future_status::timeout && window.run_handlers()) {
    }
  });
}

TorchWork::TorchWork(int rank, c10d::OpType type, const char* title, std::vector<Tensors> results,
                     const std::optional<Tensors>& inputs)
    : c10d::Work(rank, type, title, inputs), title_(title), results_(std::move(results)) {
  if (results_.empty()) results_.emplace_back();
  for (Tensors& tensors : results_) {
    for (at::Tensor& tensor : tensors) {
      if (const at::Tensor* conjugate = conjugate_behind(tensor)) tensor = at::Tensor(*conjugate);
    }
  }
  const auto list = c10::ListType::ofTensors();
  future_ =
      c10::make_intrusive<c10::ivalue::Future>(results_.size() == 1 ? list : c10::ListType::create(list));
}

TorchWork::~TorchWork() {
  // Nobody may read what a receive has written without waiting for it, so nothing is lost with its error.
  if (!exception_ || error_taken_ || overdue_ || is_receive()) return;
  if (report_ || !future_taken_) error_report()->error = exception_;
}

std::shared_ptr<ErrorReport> TorchWork::error_report() {
  if (!report_) report_ = std::make_shared<ErrorReport>();
  report_->engine = engine;
  return report_;
}

bool TorchWork::wait_until(Deadline deadline, SignalWindow& window) {
  // `wait(until)` says whether it has got what it waits for.
  const auto in_slices = [&](const auto& wait) {
    do {
      const auto slice_end = std::chrono::steady_clock::now() + SignalWindow::period;
      if (wait(std::min(deadline.value_or(slice_end), slice_end))) return true;
      if (deadline && *deadline <= slice_end) return false;
    } while (window.run_handlers());
    return false;
  };
  if (drive) drive(deadline);
  const bool has_finished = in_slices([this](auto until) {
    std::unique_lock lock(mutex_);
    return cv_.wait_until(lock, until, [this] { return completed_; });
  });
  if (!has_finished) {
    const std::lock_guard lock(mutex_);
    if (!completed_ && !overdue_.exchange(true)) ++overdue_works;
    return false;
  }
  // A callback does not wait for others, which may be behind it in the group's order.
  if (!future_taken_ || !origin || in_callback()) return true;
  return in_slices([&, &from = *origin](auto until) { return Engine::wait_for_callbacks(from, until); });
}

bool TorchWork::wait(std::chrono::milliseconds timeout) {
  constexpr std::chrono::milliseconds longest = std::chrono::years(100);
  const WithoutGil released;
  answer_interrupt();
  Deadline deadline;
  if (timeout > kNoTimeout) deadline = std::chrono::steady_clock::now() + std::min(timeout, longest);
  const std::shared_ptr<Engine> alive = engine.lock();
  if (alive && !isCompleted()) alive->refuse_in_handler();
  try {
    SignalWindow::open(alive.get(), [&](SignalWindow& window) {
      if (wait_until(deadline, window)) return;
      throw_error(ErrorCode::timeout,
                  c10::str("the wait for ", title_ != nullptr ? title_ : "a call", " timed out after ",
                           timeout.count(), " ms; the operation is still in flight"));
    });
  } catch (const pybind11::error_already_set&) {
    error_taken_ = true;  // the handler's exception stands for the abort that it has caused
    throw;
  }
  if (exception_) {
    error_taken_ = true;
    throw_to_caller(exception_);
  }
  synchronize();
  return true;
}

Tensors TorchWork::result() {
  require(isCompleted(), "the work has not finished; call wait() before result()");
  return results_[0];
}

c10::intrusive_ptr<c10::ivalue::Future> TorchWork::getFuture() {
  // Whoever waits for the future does not come through wait().
  const WithoutGil released;
  future_taken_ = true;
  if (drive) drive(std::chrono::steady_clock::now());
  return future_;
}

c10::intrusive_ptr<c10::ivalue::Future> TorchWork::getFutureResult() {
  auto result = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
  future_->addCallback([result](c10::ivalue::Future& done) {
    const bool timed_out = done.hasError() && has_code(done.exception_ptr(), ErrorCode::timeout);
    const auto outcome = timed_out         ? c10d::WorkResult::TIMEOUT
                         : done.hasError() ? c10d::WorkResult::COMM_ERROR
                                           : c10d::WorkResult::SUCCESS;
    result->markCompleted(static_cast<std::int64_t>(outcome));
  });
  return result;
}

int TorchWork::sourceRank() const {
  require(is_receive(), "only a receive has a source rank");
  return source;
}

void TorchWork::complete(const std::exception_ptr& error) {
  ticket.retire(!error);
  const TorchWork* const outer = std::exchange(completing, this);
  if (error) {
    future_->setError(error);
  } else {
    future_->markCompleted(results_.size() == 1 ? c10::IValue(results_[0]) : c10::IValue(results_));
  }
  completing = outer;
  finish(error);
  if (overdue_) --overdue_works;
}

void TorchWork::before_later_callbacks(std::function<void()> notice) {
  // A future that has already completed runs this at once, outside complete().
  future_->addCallback([this, notice = std::move(notice)](c10::ivalue::Future&) {
    if (completing == this && future_taken_) notice();
  });
}

void TorchWork::run_callback(const std::function<void()>& callback) {
  ++running_callbacks;
  callback();
  --running_callbacks;
}

bool TorchWork::in_callback() { return completing != nullptr || running_callbacks != 0; }

bool TorchWork::any_overdue() { return overdue_works != 0; }

}  // namespace collectives::pytorch
