// Lets ranks do long work of their own, such as loading, and learn how it went everywhere.
#pragma once

#include <collectives/group.h>

#include <atomic>
#include <functional>

namespace collectives::detail {

/// How work shows that it is not stuck.
class Progress {
 public:
  /// Restarts the other ranks' deadline. Throws if the group has failed, so that the work is not done in
  /// vain.
  void advance();
  /// Until the next advance(), it is enough that the process runs. This is for a wait with a limit of its
  /// own, or one that is up to the user.
  void excuse() noexcept { state_ = State::excused; }

 private:
  friend class Heartbeat;
  enum class State { idle, advanced, excused };

  std::atomic<State> state_ = State::idle;
  std::atomic<bool> is_in_vain_ = false;
};

/// Every rank calls this with work of its own, which makes no call on the group. If that throws anywhere, all
/// ranks throw the first such rank's error, and the group stays usable. The work may take any time, but a
/// rank that is stopped, or makes no progress for the group's timeout, fails the group and is named.
void fail_together(GroupCoordinator& group, const std::function<void(Progress&)>& work);

}  // namespace collectives::detail
