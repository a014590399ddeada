#pragma once

#include <span>

#include "backends/gloo/gloo_names.h"
#include "rendezvous/control/watch.h"

namespace collectives::detail {

/// Gives `context` a working pair with each of `peers`, which do likewise.
///
/// Gloo listens on a fresh port for each pair and takes whoever connects first. That may be a stranger, such
/// as a client that still dials the port's last owner. So each pair must carry a probe, both ends compare how
/// it went, and a pair that failed is made anew.
void connect_pairs(gloo::transport::Context& context, std::span<const int> peers, Watch& watch);

}  // namespace collectives::detail
