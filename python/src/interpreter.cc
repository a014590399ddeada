// Python runs signal handlers only between bytecodes of the main thread, so our own waits run them through a
// SignalWindow. While that thread waits for a future inside PyTorch, as in DDP's backward pass, the only way
// to get it back is to fail the operation from outside. So presses of Ctrl-C are counted on their way to
// Python's own handler, and a thread aborts the busy groups when the interpreter does not answer one.
#include "interpreter.h"

#include <pthread.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <future>
#include <thread>

#include "engine.h"
#include "per_process.h"

namespace collectives::pytorch {
namespace {

constexpr std::chrono::milliseconds tick(100);

using Handler = void (*)(int);
std::atomic<Handler> python_handler = nullptr;
std::atomic<unsigned> presses = 0;
std::atomic<unsigned> answered = 0;
/// Whether the interpreter has been asked for a sign of life, and has yet to give it.
std::atomic<bool> asking = false;

thread_local SignalWindow* innermost_window = nullptr;

void count_press(int number) {
  ++presses;
  python_handler.load()(number);
}

/// Every signal.signal() puts Python's handler back. A handler of some other library is left alone, because
/// it may call ours.
bool needs_wrapping(struct sigaction& action) {
  ::sigaction(SIGINT, nullptr, &action);
  const Handler current = action.sa_handler;
  if ((action.sa_flags & SA_SIGINFO) != 0 || current == SIG_DFL || current == SIG_IGN) return false;
  return python_handler == nullptr || current == python_handler;
}

void wrap_handler() {
  struct sigaction action{};
  if (!needs_wrapping(action)) return;
  const pybind11::gil_scoped_acquire gil;  // which keeps signal.signal() out
  if (!needs_wrapping(action)) return;
  python_handler = std::exchange(action.sa_handler, count_press);
  ::sigaction(SIGINT, &action, nullptr);
}

int note_answer(void*) {
  answered = presses.load();
  asking = false;
  return 0;
}

/// Returns how many presses may go unanswered. A handler of the user's may only want to set a flag, which is
/// no reason to fail a group, so that takes a second press.
unsigned ask_interpreter() {
  asking = true;
  if (Py_AddPendingCall(note_answer, nullptr) != 0) asking = false;
  // A running main thread notices the pending call when it gets the GIL back.
  const pybind11::gil_scoped_acquire gil;
  try {
    const auto signal = pybind11::module_::import("_signal");
    return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler")) ? 0 : 1;
  } catch (const pybind11::error_already_set&) {
    return 1;
  }
}

bool can_run_handlers() { return Py_IsInitialized() != 0 && ::gettid() == ::getpid(); }

void check_signals() {
  if (!can_run_handlers()) return;
  const pybind11::gil_scoped_acquire gil;
  answered = presses.load();
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

class Watcher {
 public:
  void add(const std::shared_ptr<Engine>& engine) {
    const std::lock_guard lock(mutex_);
    std::erase_if(engines_, [](const auto& one) { return one.expired(); });
    engines_.push_back(engine);
    if (!stopping_ && !thread_.joinable()) thread_ = std::thread([this] { run(); });
  }

  std::vector<std::shared_ptr<Engine>> engines() {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<Engine>> alive;
    for (const auto& one : engines_) {
      if (auto engine = one.lock()) alive.push_back(std::move(engine));
    }
    return alive;
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    stopped_.notify_all();
    if (thread_.joinable()) thread_.join();
  }

 private:
  bool pause() {
    std::unique_lock lock(mutex_);
    return !stopped_.wait_for(lock, tick, [this] { return stopping_; });
  }

  void run() {
    ::pthread_setname_np(::pthread_self(), "coll-ctrl-c");
    unsigned tolerated = 0;
    while (pause()) {
      wrap_handler();
      const unsigned before = answered;
      const unsigned unanswered = presses - before;
      if (unanswered == 0) continue;
      if (!asking) {
        tolerated = ask_interpreter();
      } else if (unanswered > tolerated) {
        for (const auto& engine : engines()) {
          if (engine->busy()) engine->abort();
        }
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable stopped_;
  bool stopping_ = false;
  std::vector<std::weak_ptr<Engine>> engines_;
  std::thread thread_;
};

Watcher& watcher() { return per_process<Watcher>(); }

}  // namespace

WithoutGil::WithoutGil() {
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) thread_state_ = PyEval_SaveThread();
}

WithoutGil::~WithoutGil() {
  if (thread_state_ != nullptr) PyEval_RestoreThread(static_cast<PyThreadState*>(thread_state_));
}

void answer_interrupt() {
  if (presses.load(std::memory_order_relaxed) != answered.load(std::memory_order_relaxed)) check_signals();
}

void throw_to_caller(const std::exception_ptr& error) {
  answer_interrupt();
  std::rethrow_exception(error);
}

void run_interruptibly(std::function<void()> task) {
  const WithoutGil released;
  std::packaged_task<void()> packaged(std::move(task));
  std::future<void> outcome = packaged.get_future();
  std::thread thread(std::move(packaged));
  try {
    while (outcome.wait_for(tick) == std::future_status::timeout) check_signals();
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
  outcome.get();
}

SignalWindow::SignalWindow(Engine* engine)
    : engine_(engine),
      outer_(std::exchange(innermost_window, this)),
      presses_before_(presses.load(std::memory_order_relaxed)) {}

SignalWindow::~SignalWindow() { innermost_window = outer_; }

bool SignalWindow::run_handlers() noexcept {
  if (raised_ || !can_run_handlers()) return !raised_;
  in_handler_ = true;
  try {
    check_signals();
  } catch (...) {
    raised_ = std::current_exception();
  }
  in_handler_ = false;
  // Whoever presses Ctrl-C twice in one wait wants it to end, whatever the handler does.
  if (engine_ != nullptr && (raised_ || presses - presses_before_ >= 2)) engine_->abort();
  return !raised_;
}

bool SignalWindow::interrupts(const Engine* engine) {
  for (const SignalWindow* window = innermost_window; window != nullptr; window = window->outer_) {
    if (window->in_handler_ && window->engine_ == engine) return true;
  }
  return false;
}

at::Tensor tensor_of(pybind11::handle object) {
  // Both are kept for good, because static objects outlive the interpreter.
  static const pybind11::handle type =
      pybind11::object(pybind11::module_::import("torch").attr("Tensor")).release();
  static const pybind11::handle address = pybind11::object(type.attr("_cdata")).release();
  if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) == 0) {
    throw pybind11::type_error(c10::str("a torch.Tensor is needed, not ", Py_TYPE(object.ptr())->tp_name));
  }
  const auto number = pybind11::reinterpret_steal<pybind11::object>(
      Py_TYPE(address.ptr())->tp_descr_get(address.ptr(), object.ptr(), nullptr));
  void* const implementation = number ? PyLong_AsVoidPtr(number.ptr()) : nullptr;
  if (implementation == nullptr) throw pybind11::error_already_set();
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
      static_cast<c10::TensorImpl*>(implementation)));
}

void enrol(const std::shared_ptr<Engine>& engine) {
  wrap_handler();
  watcher().add(engine);
}

void prepare_for_exit(bool has_failed) {
  const WithoutGil released;
  if (!has_failed && !TorchWork::any_overdue()) {
    for (const auto& engine : watcher().engines()) engine->drain();
  }
  const Deadline deadline = Engine::short_deadline();
  for (const auto& engine : watcher().engines()) engine->close(deadline);
  watcher().stop();
}

}  // namespace collectives::pytorch
