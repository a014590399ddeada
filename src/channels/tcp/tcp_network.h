#pragma once

#include "channels/network.h"

namespace collectives::detail {

/// The world's own connections: TCP, under TLS unless COLLECTIVES_ENCRYPT is off.
Network& tcp_network(ControlPlane& plane);

}  // namespace collectives::detail
