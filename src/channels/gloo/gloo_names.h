// Gloo's classes, for headers that only point to them. gloo_library.h defines them, and explains the name.
#pragma once

namespace collectives_gloo::transport {
class Context;
class Device;
class UnboundBuffer;
}  // namespace collectives_gloo::transport

namespace collectives::detail {
namespace gloo = ::collectives_gloo;
}
