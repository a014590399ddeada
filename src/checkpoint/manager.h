#pragma once

#include <collectives/checkpoint.h>
#include <collectives/task_group.h>

#include <future>

#include "base/fork.h"
#include "checkpoint/share_store.h"

namespace collectives::detail {

/// The state behind a Checkpointer: its groups, its shares, and the thread on which every save runs.
class CheckpointManager {
 public:
  enum class Return { when_saved, when_copied };

  CheckpointManager(const GroupCoordinator& parent, checkpoint::Losses wanted);
  CheckpointManager(const CheckpointManager&) = delete;
  CheckpointManager& operator=(const CheckpointManager&) = delete;
  ~CheckpointManager();

  void save(std::uint64_t version, const std::vector<checkpoint::NamedBuffer>& state, Stream stream,
            Return when);
  void reserve(const std::vector<checkpoint::NamedBuffer>& state);
  void wait();
  /// The one that restore() made, once no save is using it.
  GroupCoordinator& idle_group();
  std::optional<checkpoint::Restored> restore(const GroupCoordinator& survivors,
                                              const checkpoint::ChooseHeir& choose_heir);

  ShareStore& store() noexcept { return store_; }
  /// The stored checkpoint's, or else the next one's.
  std::shared_ptr<const CodeLayout> layout() const;
  const std::vector<int>& present() const noexcept { return parent_.ranks(); }
  bool in_forked_child() const noexcept { return mark_.in_child(); }

 private:
  /// A rank that waits for a save must not miss the failure that the others are recovering from.
  void share_parents_failure();
  void refuse_if_forked() const;
  /// A collective, for ranks that have found no checkpoint.
  void refuse_if_nobody_would_know();
  std::size_t storage_for(const Image& image) const;
  /// Fresh pages can take twenty times as long to fill as used ones. This follows any save that is under way.
  void reserve_in_background(const Image& image);
  void stop_saving(std::string_view why) noexcept;

  ForkMark mark_;
  checkpoint::Losses wanted_;
  GroupCoordinator parent_;
  /// The constructor does not make it, since that could succeed on some survivors and throw on others.
  std::optional<GroupCoordinator> group_;
  std::shared_ptr<const CodeLayout> next_layout_;
  ShareStore store_;
  std::shared_future<void> saving_;
  std::shared_future<void> reserving_;
  /// False in a replacement until its first restore().
  bool knows_history_ = true;
  bool save_was_waited_for_ = false;
  compute::TaskGroup saver_{1};  // last, so that it stops first
};

}  // namespace collectives::detail
