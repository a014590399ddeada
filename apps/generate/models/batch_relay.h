// Tells the other ranks of a stage about the micro-batches that its leading rank gets from the pipeline.
#pragma once

#include <collectives/group.h>

#include <optional>

#include "models/batch.h"

namespace collectives::detail {

/// Each call is one broadcast, and allocates nothing.
class BatchRelay {
 public:
  BatchRelay(const GroupCoordinator& peers, const BatchLimits& limits);

  /// On the first rank. A batch without rows says that no more follow.
  void send(BatchView batch);
  /// On the others. The batch lasts until the next call.
  std::optional<BatchView> receive();

 private:
  GroupCoordinator peers_;
  /// Each list, behind its length.
  std::vector<std::int32_t> words_;
};

}  // namespace collectives::detail
