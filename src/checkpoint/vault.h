#pragma once

#include <collectives/checkpoint.h>
#include <collectives/task_group.h>

#include <future>

#include "base/fork.h"
#include "checkpoint/shelf.h"

namespace collectives::detail {

/// The state behind a Checkpointer: its groups, its shares, and the thread on which every save runs.
class Vault {
 public:
  enum class Return { when_saved, when_copied };

  Vault(const GroupCoordinator& parent, checkpoint::Losses wanted);
  Vault(const Vault&) = delete;
  Vault& operator=(const Vault&) = delete;
  ~Vault();

  void save(std::uint64_t version, const std::vector<checkpoint::NamedBuffer>& state, Stream stream,
            Return when);
  void wait();
  std::optional<checkpoint::Restored> restore(const GroupCoordinator& survivors,
                                              const checkpoint::ChooseHeir& choose_heir);

  Shelf& shelf() noexcept { return shelf_; }
  /// The stored checkpoint's, or else the next one's.
  std::shared_ptr<const CodeLayout> layout() const;
  const std::vector<int>& present() const noexcept { return parent_.ranks(); }
  bool in_forked_child() const noexcept { return mark_.in_child(); }

 private:
  /// A rank that waits for a save must not miss the failure that the others are recovering from.
  void share_parents_failure();
  void stop_saving(std::string_view why) noexcept;

  ForkMark mark_;
  checkpoint::Losses wanted_;
  GroupCoordinator parent_;
  /// The constructor does not make it, since that could succeed on some survivors and throw on others.
  std::optional<GroupCoordinator> group_;
  std::shared_ptr<const CodeLayout> next_layout_;
  /// Begun on `group_`. Ranks name a checkpoint by it, and differ in it only once that group has failed.
  std::uint64_t saves_ = 0;
  Shelf shelf_;
  std::shared_future<void> saving_;
  bool save_was_waited_for_ = false;
  compute::TaskGroup saver_{1};  // last, so that it stops first
};

}  // namespace collectives::detail
