// What split_group(), new_group() and the mesh share: judging their arguments.
#pragma once

#include <optional>

#include "groups/group.h"

namespace collectives::detail {

/// "{0, 2, 4-7}".
std::string describe_list(std::span<const int> ranks);

std::vector<int> world_ranks_of(const Team& parent, std::span<const int> ranks);

/// A contract violation, ending with `advice`, if the ranks' texts differ. It takes one collective of the
/// parent, and a second to fetch the texts themselves if they do.
std::optional<Failure> compare_arguments(Group& parent, const std::string& mine, std::string_view advice);

/// Why children cannot be made from these arguments, if they cannot. Every rank that has the same
/// arguments finds the same.
std::optional<Failure> find_objection(Group& parent, const SplitRanks& lists, const GroupOptions& options);

}  // namespace collectives::detail
