// Living inside Python: its lock, Ctrl-C and its exit.
#pragma once

#include <exception>
#include <functional>
#include <memory>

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

/// From now on Ctrl-C aborts the engine's operations if they keep Python from raising KeyboardInterrupt.
void enrol(const std::shared_ptr<Engine>& engine);

/// Closes every engine, while other threads can still take the GIL. Their collectives and sends may finish
/// first, unless the program `has_failed` or has given up waiting for something.
void prepare_for_exit(bool has_failed);

}  // namespace collectives::pytorch
