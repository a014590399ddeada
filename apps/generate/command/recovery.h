// How the ranks of `collectives generate` go on after losing some.
#pragma once

#include <collectives/group.h>

#include <functional>
#include <optional>
#include <vector>

#include "command/flags.h"
#include "command/program.h"

namespace collectives::tools {

class Recovery {
 public:
  /// `world` is what init() gave, and must outlive it.
  Recovery(GroupCoordinator& world, const GenerateFlags& flags, const LaunchedRank& launch);

  /// Every rank calls this. If the job keeps going and `attempt` fails for a lost rank, the world is replaced
  /// by its successor and `attempt` is called again. It must hold no other group when it throws.
  void retry(const std::function<void()>& attempt);

  bool keeps_going() const noexcept { return replacements_ >= 0; }
  /// The ranks that the job began with.
  int full_size() const noexcept { return full_size_; }
  /// The world ranks that this process has seen go, in that order.
  const std::vector<int>& lost_ranks() const noexcept { return lost_ranks_; }

 private:
  bool can_recover_from(const Error& error) const;
  int replacements_left() const;
  bool expects_newcomers();
  GroupCoordinator successor(const Error& cause);

  GroupCoordinator& world_;
  /// A copy of the world, while replacements are left. Shrinking it shows who is lost, and leaves the world
  /// free to be repaired.
  std::optional<GroupCoordinator> census_;
  int full_size_;
  /// How many newcomers the launcher starts in all, or -1 if a loss ends the job.
  int replacements_;
  /// Whether another rank can read the prompts, and knows what has been printed.
  bool can_replace_first_;
  std::vector<int> lost_ranks_;
};

}  // namespace collectives::tools
