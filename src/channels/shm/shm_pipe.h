#pragma once

#include <memory>

#include "channels/pipe.h"
#include "channels/shm/segment.h"

namespace collectives::detail {

/// A pipe to the segment's rank `peer`. Where ranks sleep on sockets and not on their doorbells, they
/// are woken by a nudge through `nudging`; otherwise that is null.
std::unique_ptr<Pipe> make_shm_pipe(const Segment& segment, int peer, Team* nudging);

}  // namespace collectives::detail
