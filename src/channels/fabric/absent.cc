// Stands in for the fabric backend in a build without libfabric's headers.
#include "base/errors.h"
#include "channels/fabric/fabric_channels.h"

namespace collectives::detail {

std::shared_ptr<ChannelProvider> make_fabric_channels() {
  throw Error(ErrorCode::unavailable, why_no_fabric());
}

std::string why_no_fabric() {
  return "this build has no libfabric; install its headers, as Debian's package libfabric-dev does, and "
         "build "
         "again with COLLECTIVES_FABRIC on";
}

}  // namespace collectives::detail
