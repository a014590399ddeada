// What split_group(), new_group() and the mesh share: judging their arguments.
#pragma once

#include <exception>
#include <optional>

#include "groups/group.h"

namespace collectives::detail {

/// "{0, 2, 4-7}".
std::string describe_list(std::span<const int> ranks);

/// A contract violation, ending with `advice`, if the ranks' texts differ. It takes one collective of the
/// parent, and a second to fetch the texts themselves if they do.
std::optional<Failure> compare_arguments(Group& parent, const std::string& mine, std::string_view advice);

/// Why children cannot be made from these arguments, if they cannot. Every rank that has the same
/// arguments finds the same.
std::optional<Failure> find_objection(Group& parent, const SplitRanks& lists, const GroupOptions& options);

/// If a failure takes this rank out of making `child`, the members that are still at it get that same
/// failure. Otherwise they would only see this rank leave.
class ChildGuard {
 public:
  ChildGuard(Team& parent, const GroupPair& child) noexcept : parent_(parent), child_(child) {}
  ChildGuard(const ChildGuard&) = delete;
  ChildGuard& operator=(const ChildGuard&) = delete;
  ~ChildGuard();

 private:
  Team& parent_;
  const GroupPair& child_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace collectives::detail
