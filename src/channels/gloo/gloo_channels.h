// Channels over the Gloo library's TCP pairs.
#pragma once

#include <collectives/channel.h>

namespace collectives::detail {

/// Throws `unavailable` with what why_no_gloo() says.
std::shared_ptr<ChannelProvider> make_gloo_channels();

/// Empty if Gloo can run here.
std::string why_no_gloo();

}  // namespace collectives::detail
