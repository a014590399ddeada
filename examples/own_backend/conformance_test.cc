// Holds the backend to the same tests as the library's own.
#include <collectives/conformance.h>

#include "unix_channels.h"

COLLECTIVES_CONFORMANCE_SUITE(UnixChannels, [] {
  return collectives::GroupOptions{.channels = std::make_shared<own_backend::UnixChannels>()};
});
