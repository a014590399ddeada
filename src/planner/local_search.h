// Searches that move one layer at a time. `effort` bounds their work, as SplitSpace::effort() counts it.
#pragma once

#include "planner/split_space.h"

namespace collectives::detail {

/// Takes every move that lowers the value, or keeps it and makes the stages more alike.
Candidate descend(SplitSpace& space, Candidate start, std::int64_t effort);

/// Also takes moves that cost a little, less and less so, and returns the best that it saw.
Candidate wander(SplitSpace& space, Candidate start, std::int64_t effort);

}  // namespace collectives::detail
