// Gloo's headers. Include them only through this one.
//
// libtorch exports another version of Gloo under the same symbol names, and the dynamic linker would let one
// version call into the other. So Gloo's namespace has another name here, which keeps our copies of its
// inline code apart. Virtual and inline functions work as they are. Any other is an undefined symbol.
#pragma once

// NOLINTNEXTLINE(readability-identifier-naming): it stands for the namespace
#define gloo collectives_gloo
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>
#undef gloo

namespace collectives::detail {

namespace gloo = ::collectives_gloo;

using CreateGlooDevice = decltype(&gloo::transport::tcp::CreateDevice);

/// Defined by load_shared.cc or link_static.cc. Throws if the library cannot be loaded.
CreateGlooDevice find_gloo();

}  // namespace collectives::detail

/// The symbol of the real gloo::transport::tcp::CreateDevice, from which all other objects come.
#define COLLECTIVES_GLOO_CREATE_DEVICE "_ZN4gloo9transport3tcp12CreateDeviceERKNS1_4attrE"
