#include "base/wait.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "base/limits.h"

namespace collectives::detail {
namespace {

bool has_cpu_quota() {
  static const bool answer = !cpu_quotas().empty();
  return answer;
}

}  // namespace

bool Backoff::yield() noexcept {
  // Several times what a sleep and a wake-up cost, so that they are paid only by waits that dwarf them.
  constexpr auto busy_time = std::chrono::microseconds(250);
  // A yield on an idle core returns at once, and spends the quota that the peers need. A sleep and a wake-up
  // took 8 µs of CPU time in a virtual machine.
  constexpr auto busy_time_under_quota = std::chrono::microseconds(20);
  const TimePoint now = Clock::now();
  if (give_up_ == TimePoint{})
    give_up_ = now + (crowded_ && has_cpu_quota() ? busy_time_under_quota : busy_time);
  if (now >= give_up_) return false;
  ::sched_yield();
  return true;
}

void Doorbell::sleep(std::uint32_t ticket, Milliseconds at_most) noexcept {
  const timespec timeout{.tv_sec = at_most.count() / 1000, .tv_nsec = at_most.count() % 1000 * 1'000'000};
  ::syscall(SYS_futex, &word_, FUTEX_WAIT, ticket, &timeout, nullptr, 0);
}

void Doorbell::wake() noexcept { ::syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

}  // namespace collectives::detail
