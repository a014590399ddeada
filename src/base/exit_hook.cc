#include "base/exit_hook.h"

#include <cstdlib>
#include <mutex>

#include "base/fork.h"

namespace collectives::detail {

struct ExitHook::State {
  ForkMark mark;
  std::mutex mutex;
  std::function<void(int)> run;
};

// A handler cannot be taken back, so the state stays until the process ends.
ExitHook::ExitHook(std::function<void(int)> run) : state_(std::make_shared<State>()) {
  state_->run = std::move(run);
  const auto handler = [](int status, void* argument) {
    const std::unique_ptr<std::shared_ptr<State>> owner(static_cast<std::shared_ptr<State>*>(argument));
    State& state = **owner;
    if (state.mark.in_child()) return;
    const std::lock_guard lock(state.mutex);
    if (state.run) state.run(status);
  };
  ::on_exit(handler, new std::shared_ptr(state_));
}

ExitHook::~ExitHook() {
  const std::lock_guard lock(state_->mutex);
  state_->run = nullptr;
}

}  // namespace collectives::detail
