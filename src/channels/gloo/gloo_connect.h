#pragma once

#include <memory>
#include <span>

#include "channels/gloo/gloo_names.h"
#include "control/watch.h"

namespace collectives::detail {

/// Gives `context` a working pair with each of `peers`, which do likewise.
///
/// Gloo takes whoever connects first to a pair's port or, on a shared listener, first sends the pair's
/// number. That may be a stranger, such as a client that still dials the port's last owner. So each pair must
/// carry a probe, both ends compare how it went, and a pair that failed is made anew.
///
/// If a pair is given up while it connects, `context` may be kept until the process ends.
void connect_pairs(const std::shared_ptr<gloo::transport::Context>& context, std::span<const int> peers,
                   Watch& watch);

}  // namespace collectives::detail
