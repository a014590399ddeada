#pragma once

#include <collectives/group.h>

#include <functional>

namespace collectives::detail {

/// Every rank calls this with work of its own, which may take any time and makes no call on the group. If
/// that throws anywhere, all ranks throw the first such rank's error, and the group stays usable.
void fail_together(GroupCoordinator& group, const std::function<void()>& work);

}  // namespace collectives::detail
