#include "work.h"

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

TorchWork::TorchWork(int rank, c10d::OpType type, const char* title, std::vector<Tensors> results)
    : c10d::Work(rank, type, title), title_(title), results_(std::move(results)) {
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
  if (!exception_ || error_taken_ || overdue_ || source) return;
  if (report_ || !future_taken_) error_report()->error = exception_;
}

std::shared_ptr<ErrorReport> TorchWork::error_report() {
  if (!report_) report_ = std::make_shared<ErrorReport>();
  return report_;
}

bool TorchWork::wait(std::chrono::milliseconds timeout) {
  constexpr std::chrono::milliseconds longest = std::chrono::years(100);
  const WithoutGil released;
  answer_interrupt();
  Deadline deadline;
  if (timeout > kNoTimeout) deadline = std::chrono::steady_clock::now() + std::min(timeout, longest);
  if (drive) drive(deadline);
  std::unique_lock lock(mutex_);
  const auto finished = [this] { return completed_; };
  const auto time_out = [&] {
    fail("the wait for ", title_, " timed out after ", timeout.count(),
         " ms; the operation is still in flight");
  };
  if (!deadline) {
    cv_.wait(lock, finished);
  } else if (!cv_.wait_until(lock, *deadline, finished)) {
    if (!overdue_.exchange(true)) ++overdue_works;
    time_out();
  }
  lock.unlock();
  // A callback does not wait for others, which may be behind it in the group's order.
  if (future_taken_ && origin && !in_callback() && !Engine::wait_for_callbacks(*origin, deadline)) time_out();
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

int TorchWork::sourceRank() const {
  require(source.has_value(), "only a receive has a source rank");
  return *source;
}

void TorchWork::complete(const std::exception_ptr& error) {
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
