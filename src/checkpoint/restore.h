#pragma once

#include <collectives/checkpoint.h>

#include "checkpoint/share_store.h"

namespace collectives::detail {

/// The collective part of a restore, while no save is under way. Unless it fails `group`, it leaves all ranks
/// with the same stored version and no offer. `hosts` gives each rank's, as in CodeLayout.
std::optional<checkpoint::Restored> restore_from(ShareStore& store, GroupCoordinator& group,
                                                 const std::vector<int>& hosts,
                                                 const checkpoint::ChooseHeir& choose_heir);

}  // namespace collectives::detail
