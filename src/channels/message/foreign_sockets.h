#pragma once

#include <span>
#include <string>

namespace collectives::detail {

/// Marks close-on-exec every socket of this process that is bound or connected to one of `endpoints`. Each
/// starts with a sockaddr_in or sockaddr_in6. Neither Gloo nor libfabric marks its sockets, or says which
/// they are.
void close_sockets_on_exec(std::span<const std::string> endpoints);

}  // namespace collectives::detail
