#pragma once

#include "control/watch.h"

namespace collectives::detail {

/// Returns once every member of the watch's team has called it. It opens no connection, and a team has one
/// use of it.
void meet_members(Watch& watch);

}  // namespace collectives::detail
