// Channels over libfabric's reliable endpoints. FI_PROVIDER chooses among its providers.
#pragma once

#include <collectives/channel.h>

namespace collectives::detail {

/// Throws `unavailable` with what why_no_fabric() says.
std::shared_ptr<ChannelProvider> make_fabric_channels();

/// Empty if libfabric and a provider that fits are here.
std::string why_no_fabric();

}  // namespace collectives::detail
