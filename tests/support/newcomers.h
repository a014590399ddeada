// Jobs in which the later processes are newcomers.
#pragma once

#include <collectives/testing.h>

namespace collectives::test {

/// Adds what makes the first `members` processes a world of their own, and the others wait to join it.
inline testing::RankOptions with_newcomers_after(int members, testing::RankOptions options = {}) {
  options.environment = [members, given = options.environment](int rank) {
    auto variables = given ? given(rank) : std::map<std::string, std::string>();
    variables.emplace("WORLD_SIZE", std::to_string(members));
    variables.emplace("LOCAL_WORLD_SIZE", "");
    if (rank >= members) variables.emplace("COLLECTIVES_JOIN", "1");
    return variables;
  };
  return options;
}

/// Returns once it has that size.
inline GroupCoordinator grown_to(int size, GroupCoordinator group) {
  while (group.size() < size) group = group.grow();
  return group;
}

}  // namespace collectives::test
