// The first member calls the roll, and the others answer by the way that the call came. An answer is lost if
// a rank on that way stops, or is held up by a link that is still recovering. So the call is repeated, and is
// then answered by every way.
#include "control/barrier.h"

#include "base/hash.h"

namespace collectives::detail {
namespace {

constexpr std::uint64_t meeting_topic = hash_text("meeting");
constexpr int first_member = 0;
constexpr std::string_view release = "go";

void call_members(Watch& watch) {
  Team& team = watch.team();
  std::vector<int> missing = team.others_than({&first_member, 1});
  TimePoint next_call{};
  // Each call floods the world, and a split has hundreds of groups call at once. Repeating them while they
  // are merely slow would swamp the links.
  Milliseconds pause = ControlPlane::patience + Milliseconds(20) * team.plane()->size();
  for (Milliseconds nap(0); !missing.empty();) {
    if (Clock::now() >= next_call) {
      std::vector<int> remote = missing;
      std::erase_if(remote, [&](int rank) { return team.plane()->is_local(team.plane_ranks()[rank]); });
      team.multicast(remote, meeting_topic);
      if (next_call != TimePoint{} && !remote.empty()) {
        team.plane()->check_reach();
        pause *= 2;
      }
      next_call = deadline_after(pause);
    }
    if (const auto answer = team.mailbox().try_receive(missing, meeting_topic, deadline_after(nap))) {
      std::erase(missing, answer->first);
      watch.progressed();
      next_call = deadline_after(pause);
    } else {
      nap = watch.poll(missing);
    }
  }
  team.broadcast(meeting_topic, release);
}

}  // namespace

void meet_members(Watch& watch) {
  Team& team = watch.team();
  if (team.rank() == first_member) return call_members(watch);
  if (team.plane()->is_local(team.plane_ranks()[first_member])) team.reply(first_member, meeting_topic);
  bool has_answered = false;
  for (Milliseconds nap = ControlPlane::tick_period;;) {
    if (const auto call =
            team.mailbox().try_receive({&first_member, 1}, meeting_topic, deadline_after(nap))) {
      if (call->second.body == release) return;
      std::exchange(has_answered, true) ? team.reply_surely(first_member, meeting_topic, {})
                                        : team.reply(first_member, meeting_topic);
      continue;
    }
    try {
      nap = watch.poll(first_member);
    } catch (const Error&) {
      // News from a member that was released sooner can overtake this rank's release.
      const TimePoint until = deadline_after(ControlPlane::patience / 2);
      while (const auto late = team.mailbox().try_receive({&first_member, 1}, meeting_topic, until)) {
        if (late->second.body == release) return;
      }
      throw;
    }
  }
}

}  // namespace collectives::detail
