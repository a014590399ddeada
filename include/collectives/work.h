#pragma once

#include <collectives/types.h>

#include <chrono>
#include <exception>
#include <functional>
#include <memory>

namespace collectives {

namespace detail {
struct Operation;
}

/// An operation in flight. Its buffers belong to the library until it has finished.
/// Dropping or overwriting an unfinished Work waits for it. An error that no wait, test or callback has taken
/// is then thrown by the group's next call, or logged if there is none.
class [[nodiscard]] Work {
 public:
  /// Work that has already finished.
  Work() noexcept = default;
  explicit Work(std::shared_ptr<detail::Operation> operation) noexcept;
  Work(Work&& other) noexcept = default;
  Work& operator=(Work&& other) noexcept;
  ~Work();

  /// Returns once the operation has finished, on the GPU too. Rethrows its error.
  void wait();
  /// Orders later work on `stream` after the operation. For CPU buffers this is wait().
  void wait(Stream stream);
  /// Like wait(), but returns false after `duration`, which harms nothing.
  bool wait_for(std::chrono::nanoseconds duration);
  /// Whether the operation has finished. Never waits. Rethrows its error.
  bool test();
  /// Calls `callback` once, with the error or null, when the operation finishes: at once if it has,
  /// and otherwise on the thread that finishes it. Of the group's calls it may make isend, irecv and
  /// async; the others could wait, and are refused.
  void on_completion(std::function<void(std::exception_ptr)> callback);

 private:
  std::shared_ptr<detail::Operation> operation_;
};

}  // namespace collectives
