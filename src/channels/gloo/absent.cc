// Stands in for the gloo backend in a build without Gloo.
#include "base/errors.h"
#include "channels/gloo/gloo_channels.h"

namespace collectives::detail {

std::shared_ptr<ChannelProvider> make_gloo_channels() { throw Error(ErrorCode::unavailable, why_no_gloo()); }

std::string why_no_gloo() {
  return "this build has no Gloo; install it, as Debian's package libgloo-dev does, and build again with "
         "COLLECTIVES_GLOO on";
}

}  // namespace collectives::detail
