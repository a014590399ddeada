#pragma once

#include <functional>
#include <memory>

namespace collectives::detail {

/// Runs a function if the process calls exit() while this lives, as when it is part of a local variable's
/// group. That is before the exit handlers of the libraries that were in use when this was made, and never
/// in a forked child.
class ExitHook {
 public:
  explicit ExitHook(std::function<void(int status)> run);
  ExitHook(const ExitHook&) = delete;
  ExitHook& operator=(const ExitHook&) = delete;
  /// Waits for the function, if it is running.
  ~ExitHook();

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace collectives::detail
