#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "groups/group.h"

namespace collectives::detail {

/// The state behind a Work. It keeps its group alive, so that they can be dropped in any order.
struct Operation {
  std::shared_ptr<Group> group;
  std::shared_ptr<Completion> completion;
  /// Of a coordinator's async(), which may end with this group's failure.
  std::shared_ptr<Group> device_group{};
  /// Of a transfer whose group a coordinator chose.
  std::optional<Placement::Call> placed{};
  std::atomic<bool> was_waited_for{false};
  /// Whether the application has had the error, or a callback will.
  std::atomic<bool> error_taken{false};
};

}  // namespace collectives::detail
