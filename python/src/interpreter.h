// Living inside Python: its lock, its signal handlers and its exit.
#pragma once

#include <ATen/core/Tensor.h>
#include <collectives/while_waiting.h>
#include <pybind11/pytypes.h>

#include <exception>
#include <functional>
#include <memory>

#include "errors.h"

namespace collectives::pytorch {

class Engine;

/// Releases the GIL, if this thread has it. Dropping a tensor and running a future's callback can both need
/// the GIL, so no thread may hold it while it waits for another.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  void* thread_state_ = nullptr;
};

/// Runs Python's signal handlers if Ctrl-C has been pressed, and throws what they raise. It comes before
/// every wait, so that a press that Python has dealt with does not count against that wait.
void answer_interrupt();

/// Throws KeyboardInterrupt if that is why an operation failed, and otherwise `error`.
[[noreturn]] void throw_to_caller(const std::exception_ptr& error);

/// Runs a task that cannot be aborted, on a thread that is left behind if a signal handler raises.
void run_interruptibly(std::function<void()> task);

/// The same for a task with a result, which throws the library's errors. `make` must own what it uses.
template <class Make>
auto interruptibly(const GlobalRanks& global_ranks, Make make) {
  const auto made = std::make_shared<decltype(make())>();
  try {
    run_interruptibly([made, make = std::move(make)] { *made = make(); });
  } catch (const Error& error) {
    global_ranks.raise(error);
  }
  return *made;
}

/// Runs Python's signal handlers while the main thread waits for an operation of `engine`, which may be null.
/// A handler that raises aborts the engine.
class SignalWindow {
 public:
  /// How often a wait outside the library calls run_handlers().
  static constexpr std::chrono::milliseconds period{50};

  /// Calls `wait(window)`, and throws what a handler raised in place of its outcome.
  template <class Wait>
  static void open(Engine* engine, const Wait& wait) {
    SignalWindow window(engine);
    try {
      wait(window);
    } catch (...) {
      if (!window.raised_) throw;
    }
    if (window.raised_) std::rethrow_exception(window.raised_);
  }
  SignalWindow(const SignalWindow&) = delete;
  SignalWindow& operator=(const SignalWindow&) = delete;
  ~SignalWindow();

  /// Returns false if one has raised.
  bool run_handlers() noexcept;
  /// Whether this thread is in a handler that interrupts a wait for that engine.
  static bool interrupts(const Engine* engine);

 private:
  explicit SignalWindow(Engine* engine);

  Engine* engine_;
  SignalWindow* outer_;
  unsigned presses_before_;
  bool in_handler_ = false;
  std::exception_ptr raised_;
  WhileWaiting in_library_{[this] { run_handlers(); }};
};

/// PyTorch's own conversion is in libtorch_python, which the module does not link to. It needs the GIL.
at::Tensor tensor_of(pybind11::handle object);

/// From now on Ctrl-C aborts the engine's operations if they keep Python from raising KeyboardInterrupt.
void enrol(const std::shared_ptr<Engine>& engine);

/// Closes every engine, while other threads can still take the GIL. Their collectives and sends may finish
/// first, unless the program `has_failed` or has given up waiting for something.
void prepare_for_exit(bool has_failed);

}  // namespace collectives::pytorch
