#pragma once

#include <span>
#include <string_view>

#include "control/team.h"

namespace collectives::detail {

/// Guards the waits of one call. It costs nothing until a wait is about to sleep: only then does it read
/// the clock and look for failures.
class Watch {
 public:
  [[gnu::always_inline]] Watch(Team& team, const Signature& call, Milliseconds timeout)
      : team_(team), timeout_(timeout) {
    copy_words(call_, call);
    if (team.plane()->has_last_error() && !team.failed()) [[unlikely]] {
      team.plane()->set_last_error(std::nullopt);
    }
  }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() { progressed(); }

  Team& team() const noexcept { return team_; }
  const Signature& call() const noexcept { return call_; }
  Milliseconds timeout() const noexcept { return timeout_; }

  /// Says that the call has been launched, and that this watches it on its stream.
  void follow_stream() noexcept { on_stream_ = true; }

  /// Restarts the deadline.
  void progressed() noexcept {
    if (idle_since_ == TimePoint{}) return;
    idle_since_ = {};
    reprieve_ = {};
    probed_ = false;
    team_.status().resume();
  }

  /// Call it before each sleep, with the ranks that the wait is for. Throws the group's error if the
  /// group has failed, the call cannot finish or its deadline has passed. Returns how long to sleep.
  Milliseconds poll(std::span<const int> awaited);
  Milliseconds poll(int awaited) { return poll({&awaited, 1}); }

  /// Fails the group and throws its error.
  [[noreturn]] void fail(const Failure& failure);
  /// A connection to `peer` failed. That is nearly always an effect, so this waits a while to hear the
  /// cause from the control plane, and throws.
  [[noreturn]] void link_broke(int peer, std::string_view what);

 private:
  /// See WhileWaiting.
  static bool run_callback_if_due();
  void check(std::span<const int> awaited);
  [[noreturn]] void fail_on_link(int peer, std::string_view what);
  Wait wait() const noexcept {
    return !is_collective(call_.kind) ? Wait::elsewhere : on_stream_ ? Wait::on_stream : Wait::in_collective;
  }

  Team& team_;
  Signature call_;
  Milliseconds timeout_;
  TimePoint idle_since_{};
  TimePoint reprieve_{};
  bool probed_ = false;
  bool saw_broken_links_ = false;
  bool on_stream_ = false;
};

}  // namespace collectives::detail
