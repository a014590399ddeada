// What a control plane knows of whom each rank would go on without. A host's page holds its own ranks' wills,
// and lifelines carry the others.
#include "control/control_plane.h"
#include "control/overlay.h"

namespace collectives::detail {

void ControlPlane::amend_will(std::span<const int> ranks, int change) {
  if (ranks.empty()) return;
  const std::lock_guard lock(mutex_);
  const int row = peers_[rank()].row;
  for (const int other : ranks) page_.write_will(row, other, (peers_[other].times_disowned += change) != 0);
  overlay_->set_will(page_.read_will(row, size()));
}

std::optional<ControlPlane::Will> ControlPlane::find_will(int other) {
  if (const std::optional<Will>& told = peers_.at(other).will; told && told->is_last) return told;
  if (!is_local(other)) {
    auto disowned = overlay_->last_will_of(other);
    return disowned ? std::optional(Will{std::move(*disowned), true}) : peers_[other].will;
  }
  if (!open_) return std::nullopt;
  const bool is_last = overlay_->has_seen_end_of(other);
  return Will{page_.read_will(peers_[other].row, size()), is_last};
}

std::optional<ControlPlane::Will> ControlPlane::last_will_of(int other) {
  const std::lock_guard lock(mutex_);
  std::optional<Will> will = find_will(other);
  return will && will->is_last ? will : std::nullopt;
}

std::map<int, ControlPlane::Will> ControlPlane::collect_wills(std::span<const int> ranks) {
  std::unique_lock lock(mutex_);
  for (const int other : ranks) {
    wanted_wills_.insert(other);
    if (std::optional<Will>& will = peers_[other].will; will && !will->is_last) will.reset();
  }
  ++queries_;  // so that no answer that is on its way counts as current
  lock.unlock();
  survey();
  lock.lock();
  std::map<int, Will> wills;
  for (const int other : ranks) {
    wanted_wills_.erase(wanted_wills_.find(other));
    if (std::optional<Will> will = find_will(other)) wills.emplace(other, std::move(*will));
  }
  return wills;
}

}  // namespace collectives::detail
