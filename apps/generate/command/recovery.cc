#include "command/recovery.h"

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "command/session.h"

namespace collectives::tools {

// A newcomer joins only a world of full size, since one that has shrunk is not repaired.
Recovery::Recovery(GroupCoordinator& world, const GenerateFlags& flags, const LaunchedRank& launch)
    : world_(world),
      full_size_(world.size()),
      replacements_(launch.replacements.value_or(flags.keep_going || launch.is_newcomer ? 0 : -1)),
      can_replace_first_(flags.transcript && !flags.is_conversation()) {}

void Recovery::retry(const std::function<void()>& attempt) {
  while (true) {
    if (world_.ranks().front() != 0 && !can_replace_first_) {
      throw Error(ErrorCode::unavailable, "rank 0 is lost, and no other rank has its prompts and its output",
                  {0});
    }
    try {
      // All must make the same choice in successor(), whatever their launchers say.
      std::array first_ranks{replacements_};
      world_.broadcast(first_ranks, 0);
      replacements_ = first_ranks.front();
      return attempt();
    } catch (const Error& error) {
      if (!can_recover_from(error)) throw;
      world_ = successor();
      const std::vector<int>& lost = world_.shrink_report().lost_ranks;
      // A rank that was only too slow would be so again.
      if (lost.empty()) throw;
      lost_ranks_.insert(lost_ranks_.end(), lost.begin(), lost.end());
    }
  }
}

bool Recovery::can_recover_from(const Error& error) const {
  return keeps_going() && !was_interrupted() &&
         (error.code() == ErrorCode::peer_lost || error.code() == ErrorCode::timeout);
}

GroupCoordinator Recovery::successor() {
  // Newcomers get the next world ranks.
  const int newcomers = std::ranges::max(world_.ranks()) + 1 - full_size_;
  if (world_.size() == full_size_ && newcomers < replacements_) {
    try {
      return world_.repair();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::timeout) throw;
    }
  }
  return world_.shrink();
}

}  // namespace collectives::tools
