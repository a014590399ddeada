#include "base/wait.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "base/limits.h"
#include "base/thread.h"

namespace collectives::detail {
namespace {

/// A yield to a thread that computes, and does not wait, loses a whole time slice. After two such yields
/// close together, a thread that should have its core to itself makes none for a while.
constexpr auto lost_slice = std::chrono::microseconds(700);
constexpr Milliseconds close_together(50);
constexpr Milliseconds time_without_yields(250);
constinit thread_local TimePoint no_yields_until{};

}  // namespace

Cores cores_when(bool crowded) {
  if (!crowded) return Cores::own;
  static const bool has_quota = !cpu_quotas().empty();
  return has_quota ? Cores::rationed : Cores::shared;
}

bool Backoff::yield() noexcept {
  // Several times what a sleep and a wake-up cost, so that they are paid only by waits that dwarf them.
  constexpr auto busy_time = std::chrono::microseconds(250);
  // A yield on an idle core returns at once, and spends the quota that the peers need. A sleep and a wake-up
  // took 8 µs of CPU time in a virtual machine.
  constexpr auto busy_time_under_quota = std::chrono::microseconds(20);
  const TimePoint now = Clock::now();
  if (give_up_ == TimePoint{})
    give_up_ = now + (cores_ == Cores::rationed ? busy_time_under_quota : busy_time);
  if (now >= give_up_) return false;
  // A thread of the library would take the time from its own application.
  if (cores_ == Cores::own && now < no_yields_until) return !on_library_thread();
  ::sched_yield();
  if (const TimePoint back = Clock::now(); back - now > lost_slice)
    no_yields_until = now < no_yields_until + close_together ? back + time_without_yields : back;
  return true;
}

void Doorbell::sleep(std::uint32_t ticket, Milliseconds at_most) noexcept {
  const timespec timeout{.tv_sec = at_most.count() / 1000, .tv_nsec = at_most.count() % 1000 * 1'000'000};
  ::syscall(SYS_futex, &word_, FUTEX_WAIT, ticket, &timeout, nullptr, 0);
}

void Doorbell::wake() noexcept { ::syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

}  // namespace collectives::detail
