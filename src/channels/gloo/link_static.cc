// Reaches a Gloo that is a static library.
#include "channels/gloo/gloo_library.h"

namespace collectives_gloo::transport::tcp {

std::shared_ptr<transport::Device> linked_create_device(const attr& address) __asm__(
    COLLECTIVES_GLOO_CREATE_DEVICE);

std::shared_ptr<transport::Device> CreateDevice(const attr& address) { return linked_create_device(address); }

}  // namespace collectives_gloo::transport::tcp
