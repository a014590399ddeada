// Threads and signals, as a guest in someone else's process should handle them.
#pragma once

#include <chrono>
#include <csignal>
#include <functional>
#include <thread>

namespace collectives::detail {

/// Blocks asynchronous signals on this thread for a scope. Threads started in it inherit that, so the
/// application's signals go to its own threads.
class SignalsBlocked {
 public:
  SignalsBlocked() noexcept;
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked();

 private:
  sigset_t previous_{};
};

/// Swallows any SIGPIPE that this thread raises in a scope, without touching the process's handlers.
class SigpipeGuard {
 public:
  SigpipeGuard() noexcept;
  SigpipeGuard(const SigpipeGuard&) = delete;
  SigpipeGuard& operator=(const SigpipeGuard&) = delete;
  ~SigpipeGuard();

 private:
  bool was_blocked_ = false;
};

/// In this scope, the thread does not take the core from one that wakes it. It gets an idle core, or else
/// runs when the waker waits or has used up its time slice.
class WakesWithoutPreempting {
 public:
  WakesWithoutPreempting() noexcept;
  WakesWithoutPreempting(const WakesWithoutPreempting&) = delete;
  WakesWithoutPreempting& operator=(const WakesWithoutPreempting&) = delete;
  ~WakesWithoutPreempting();

 private:
  bool has_changed_policy_;
};

/// A group's threads end after this long without work, so that a group at rest holds none.
inline constexpr std::chrono::seconds idle_thread_lifetime{2};

/// Starts a thread that takes no asynchronous signals. `name` is a literal of at most 15 characters.
std::thread start_thread(const char* name, std::function<void()> body);

/// Whether start_thread() made the calling thread.
bool on_library_thread() noexcept;

/// Joins `thread`, or detaches it when that is the calling thread.
void finish_thread(std::thread& thread) noexcept;

}  // namespace collectives::detail
