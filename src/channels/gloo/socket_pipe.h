#pragma once

#include <memory>

#include "channels/pipe.h"

namespace collectives::detail {

/// A pipe over a connected, non-blocking socket.
std::unique_ptr<Pipe> make_socket_pipe(Fd socket);

}  // namespace collectives::detail
