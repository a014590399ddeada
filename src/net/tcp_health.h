// What the kernel knows of a TCP connection's path.
#pragma once

#include "base/clock.h"

namespace collectives::detail {

/// Has the kernel close the connection once the other host has been unreachable for `limit`. A stopped
/// process is not affected while its socket has room, since its kernel still answers.
void close_when_cut_off(int socket, Milliseconds limit);

/// Whether the other end has room for what this end sends, and yet acknowledges none of it.
bool loses_packets(int socket);

/// Whether packets are being lost, and nothing has come for `limit`. The kernel's own count starts again at
/// the first write after a pause, so it can take twice as long.
bool is_cut_off(int socket, Milliseconds limit);

/// Whether the kernel holds bytes that it has not sent yet. A reset would lose them.
bool has_unsent_bytes(int socket);

}  // namespace collectives::detail
