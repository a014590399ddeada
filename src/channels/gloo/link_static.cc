// Reaches a Gloo that is a static library.
#include "channels/gloo/gloo_library.h"

namespace collectives::detail {

std::shared_ptr<gloo::transport::Device> linked_create_device(
    const gloo::transport::tcp::attr& address) __asm__(COLLECTIVES_GLOO_CREATE_DEVICE);

CreateGlooDevice find_gloo() { return linked_create_device; }

}  // namespace collectives::detail
