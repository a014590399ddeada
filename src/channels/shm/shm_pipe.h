#pragma once

#include <memory>

#include "channels/pipe.h"
#include "channels/shm/segment.h"

namespace collectives::detail {

/// A pipe to the segment's rank `peer`.
std::unique_ptr<Pipe> make_shm_pipe(const Segment& segment, int peer);

}  // namespace collectives::detail
