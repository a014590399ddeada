#pragma once

#include <collectives/group.h>

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "errors.h"
#include "operations.h"
#include "work.h"

namespace collectives::pytorch {

/// A group's sends and receives. It keeps their tensors until they have finished.
class Transfers : public std::enable_shared_from_this<Transfers> {
 public:
  Transfers(const ProcessGroup& group, GlobalRanks global_ranks)
      : group_(group), global_ranks_(std::move(global_ranks)) {}

  WorkPtr post(std::weak_ptr<Engine> engine, c10d::OpType direction, const at::Tensor& tensor,
               std::optional<int> peer, int tag, const CallOptions& options);

  bool busy();
  std::optional<Error> failure();
  void abort(const Abort& how);
  /// Waits for the sends in flight, apart from those for which a wait has already run out.
  void finish_sends();
  /// Refuses further transfers, aborts those that are not done by the deadline, and leaves the group.
  void close(std::chrono::steady_clock::time_point deadline);

 private:
  struct Entry;

  std::optional<ProcessGroup> group();
  void forget_finished();

  std::optional<ProcessGroup> group_;
  GlobalRanks global_ranks_;
  /// The library takes one submitter at a time. Posting can finish an earlier transfer, whose callback may
  /// post.
  std::recursive_mutex posting_;
  /// For `group_` and what follows. Nothing that can take the GIL happens under it.
  std::mutex mutex_;
  std::vector<const Entry*> finished_;
  std::unordered_map<const Entry*, std::shared_ptr<Entry>> entries_;
};

}  // namespace collectives::pytorch
