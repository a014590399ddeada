#pragma once

#include "channels/network.h"

namespace collectives::detail {

/// The world's network of that name. If it has none yet, one whose channels come from the provider that
/// `make` gives. The two ends of a channel swap their addresses over a control link.
Network& provided_network(ControlPlane& plane, std::string_view name,
                          const std::function<std::shared_ptr<ChannelProvider>()>& make);

}  // namespace collectives::detail
