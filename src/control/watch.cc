#include "control/watch.h"

#include <collectives/while_waiting.h>
#include <fmt/core.h>

#include <thread>

#include "control/overlay.h"

namespace collectives {
namespace {

thread_local WhileWaiting* innermost = nullptr;

}  // namespace

WhileWaiting::WhileWaiting(std::function<void()> callback) noexcept
    : callback_(std::move(callback)), outer_(std::exchange(innermost, this)) {}

WhileWaiting::~WhileWaiting() { innermost = outer_; }

}  // namespace collectives

namespace collectives::detail {

bool Watch::run_callback_if_due() {
  WhileWaiting* const scope = innermost;
  if (scope == nullptr || Clock::now() < scope->due_) return false;
  const bool is_due = scope->due_ != TimePoint{};
  if (is_due) {
    innermost = nullptr;
    scope->callback_();
    innermost = scope;
  }
  scope->due_ = deadline_after(ControlPlane::tick_period);
  return is_due;
}

void Watch::check(std::span<const int> awaited) {
  if (team_.failed()) throw team_.error(call_);
  if (idle_since_ == TimePoint{}) idle_since_ = Clock::now();
  team_.status().stall(call_, idle_since_,
                       {awaited.empty() ? -1 : team_.plane_ranks()[awaited.front()], wait()});
  if (const auto failure = team_.find_fatal_departure(call_, awaited, idle_since_, on_stream_))
    fail(*failure);
  for (const int rank : awaited) {
    if (team_.plane()->overlay().is_cut_off_from(team_.plane_ranks()[rank])) fail_on_link(rank, {});
  }
}

Milliseconds Watch::poll(std::span<const int> awaited) {
  check(awaited);
  // The caller must look again at what has arrived meanwhile, before the deadline is judged.
  if (run_callback_if_due()) return Milliseconds(1);
  ControlPlane& plane = *team_.plane();
  const TimePoint deadline = std::max(deadline_after(timeout_, idle_since_), reprieve_);
  const Milliseconds left = time_left(deadline);
  // Asking early tells stopped ranks from live ones by the deadline. With a short timeout, ordinary
  // waits must not set that off.
  const Milliseconds lead = std::min(ControlPlane::patience, timeout_ / 2);
  if (!probed_ && left <= lead && plane.is_turn_to_survey(deadline - lead)) {
    probed_ = true;
    plane.probe();
  }
  if (left.count() > 0) return std::min(left, ControlPlane::tick_period);
  if (!probed_) return ControlPlane::tick_period;

  Stall stall{.plane_rank = plane.rank(),
              .team = team_.id(),
              .team_ranks = team_.plane_ranks(),
              .call = call_,
              .wait = wait(),
              .timeout = timeout_};
  for (const int rank : awaited) stall.awaited.push_back(team_.plane_ranks()[rank]);
  // A rank that timed out elsewhere just before this wait did is on its way here, and not at fault.
  const std::vector<Sighting> sightings =
      plane.survey(std::max(idle_since_, Clock::now() - std::chrono::seconds(1)));
  check(awaited);
  const auto links = find_broken_links(stall, sightings);
  // A rank that came just as the deadline passed leaves nobody to blame, and the call is about to move.
  // And a link that is merely losing a packet soon recovers.
  const bool may_end = !links.empty() || all_have_come(stall, sightings) || is_dissolving(stall, sightings);
  // A link that has only just recovered leaves ranks behind it that have yet to catch up.
  const bool has_link_recovered = std::exchange(saw_broken_links_, !links.empty()) && links.empty();
  if (may_end && (reprieve_ == TimePoint{} || has_link_recovered)) {
    reprieve_ = deadline_after(ControlPlane::patience);
    return Milliseconds(1);
  }
  if (links.empty()) fail(explain_stall(stall, sightings, plane.world().members));
  for (const auto& link : links) plane.overlay().report_broken_link(link);
  fail(broken_links_failure(ErrorCode::timeout, links, plane.world().members));
}

void Watch::fail(const Failure& failure) {
  team_.fail(failure);
  throw team_.error(call_);
}

void Watch::link_broke(int peer, std::string_view what) {
  team_.note_broken_link(peer);
  for (const TimePoint give_up = deadline_after(std::chrono::seconds(5)); Clock::now() < give_up;) {
    std::this_thread::sleep_for(std::min(poll(peer), Milliseconds(5)));
  }
  fail_on_link(peer, what);
}

void Watch::fail_on_link(int peer, std::string_view what) {
  ControlPlane& plane = *team_.plane();
  const std::pair link(plane.rank(), team_.plane_ranks()[peer]);
  plane.overlay().report_broken_link(link);
  Failure failure = broken_links_failure(ErrorCode::peer_lost, {&link, 1}, plane.world().members);
  if (!what.empty()) failure.cause.insert(failure.cause.rfind('\n'), fmt::format(": {}", what));
  fail(failure);
}

}  // namespace collectives::detail
