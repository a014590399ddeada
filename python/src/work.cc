#include "work.h"

#include "errors.h"
#include "interpreter.h"

namespace collectives::pytorch {
namespace {

thread_local const TorchWork* completing = nullptr;

}  // namespace

TorchWork::TorchWork(int rank, c10d::OpType type, const char* title, std::vector<Tensors> results)
    : c10d::Work(rank, type, title), title_(title), results_(std::move(results)) {
  if (results_.empty()) results_.emplace_back();
  const auto list = c10::ListType::ofTensors();
  future_ =
      c10::make_intrusive<c10::ivalue::Future>(results_.size() == 1 ? list : c10::ListType::create(list));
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
  if (!deadline) {
    cv_.wait(lock, finished);
  } else if (!cv_.wait_until(lock, *deadline, finished)) {
    fail("the wait for ", title_, " timed out after ", timeout.count(),
         " ms; the operation is still in flight");
  }
  lock.unlock();
  if (exception_) throw_to_caller(exception_);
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
}

void TorchWork::before_later_callbacks(std::function<void()> notice) {
  // A future that has already completed runs this at once, outside complete().
  future_->addCallback([this, notice = std::move(notice)](c10::ivalue::Future&) {
    if (completing == this && future_taken_) notice();
  });
}

bool TorchWork::in_callback() { return completing != nullptr; }

}  // namespace collectives::pytorch
