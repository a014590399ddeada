// The shares that a rank holds, and the rule that keeps the ranks on one version.
//
// A rank offers a share when it is complete, and adopts it only on learning that all ranks have offered
// theirs. It gives an offer up only on learning that some rank has none, or that all go back to the version
// before. So whichever calls finish where, the survivors of any failure have a version in common.
#pragma once

#include <mutex>
#include <optional>

#include "checkpoint/share.h"

namespace collectives::detail {

/// Any thread may call it.
class ShareStore {
 public:
  /// Blank, but for the memory of the share that was last given up.
  Share take_spare() {
    const std::lock_guard lock(mutex_);
    return std::exchange(spare_, {});
  }

  void put_spare(Share spare) {
    const std::lock_guard lock(mutex_);
    spare_ = std::move(spare);
  }

  /// For a share of the stored checkpoint that has been rebuilt, or has a new layout.
  void store(Share share) {
    const std::lock_guard lock(mutex_);
    stored_ = std::move(share);
  }

  void offer(Share share) {
    const std::lock_guard lock(mutex_);
    offered_ = std::move(share);
  }

  /// Keeps the share with that id, if there is one, and no other.
  void adopt(std::optional<std::uint64_t> id) {
    const std::lock_guard lock(mutex_);
    if (offered_ && offered_->id == id) stored_.swap(offered_);
    if (!offered_) return;
    spare_ = {.image = std::move(offered_->image), .parity = std::move(offered_->parity)};
    offered_.reset();
    spare_.image.set_aside();
    spare_.parity.set_aside();
  }

  std::optional<Share> stored() const {
    const std::lock_guard lock(mutex_);
    return stored_;
  }
  std::optional<Share> offered() const {
    const std::lock_guard lock(mutex_);
    return offered_;
  }

 private:
  mutable std::mutex mutex_;
  std::optional<Share> stored_;
  std::optional<Share> offered_;
  Share spare_;
};

}  // namespace collectives::detail
