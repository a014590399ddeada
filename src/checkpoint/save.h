#pragma once

#include <collectives/group.h>

#include "checkpoint/image.h"
#include "checkpoint/share_store.h"

namespace collectives::detail {

/// The collective part of a save. `share` has all that a rank knows alone, and room for its image, which is
/// written from `unwritten` on the way unless that is null. It ends on `store`, adopted if the call returns.
void encode_share(GroupCoordinator& group, checkpoint::Losses wanted, Share share, const Image* unwritten,
                  ShareStore& store);

}  // namespace collectives::detail
