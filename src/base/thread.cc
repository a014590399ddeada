#include "base/thread.h"

#include <pthread.h>
#include <sched.h>

#include <system_error>

#include "base/errors.h"

namespace collectives::detail {
namespace {

thread_local bool is_library_thread = false;

sigset_t only_sigpipe() {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGPIPE);
  return set;
}

bool set_policy(int policy) noexcept {
  const sched_param no_priority{};
  return ::sched_setscheduler(0, policy, &no_priority) == 0;
}

}  // namespace

SignalsBlocked::SignalsBlocked() noexcept {
  sigset_t set;
  sigfillset(&set);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT}) sigdelset(&set, fault);
  pthread_sigmask(SIG_BLOCK, &set, &previous_);
}

SignalsBlocked::~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

SigpipeGuard::SigpipeGuard() noexcept {
  const sigset_t set = only_sigpipe();
  sigset_t previous;
  pthread_sigmask(SIG_BLOCK, &set, &previous);
  was_blocked_ = sigismember(&previous, SIGPIPE) == 1;
}

SigpipeGuard::~SigpipeGuard() {
  if (was_blocked_) return;
  const sigset_t set = only_sigpipe();
  const timespec no_wait{};
  sigtimedwait(&set, nullptr, &no_wait);
  pthread_sigmask(SIG_UNBLOCK, &set, nullptr);
}

// Any other policy is the application's choice.
WakesWithoutPreempting::WakesWithoutPreempting() noexcept
    : has_changed_policy_(::sched_getscheduler(0) == SCHED_OTHER && set_policy(SCHED_BATCH)) {}

WakesWithoutPreempting::~WakesWithoutPreempting() {
  if (has_changed_policy_) set_policy(SCHED_OTHER);
}

std::thread start_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      is_library_thread = true;
      body();
    });
  } catch (const std::system_error& error) {
    throw_errno("start a thread", error.code().value());
  }
}

bool on_library_thread() noexcept { return is_library_thread; }

void finish_thread(std::thread& thread) noexcept {
  if (!thread.joinable()) return;
  if (thread.get_id() == std::this_thread::get_id()) {
    thread.detach();
  } else {
    thread.join();
  }
}

}  // namespace collectives::detail
