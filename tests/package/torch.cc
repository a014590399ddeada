// Linked beside core.cc, this has libtorch use its own Gloo in the same program.
#include <dlfcn.h>

#include <cstdlib>
#include <iostream>
#include <memory>
#include <string>
#include <typeinfo>

// Declared here, because a PyTorch without Gloo's headers cannot compile its ProcessGroupGloo.hpp.
namespace gloo::transport {
class Device {
 public:
  virtual ~Device() = 0;
};
}  // namespace gloo::transport

namespace c10d {
struct ProcessGroupGloo {
  // NOLINTNEXTLINE(readability-identifier-naming): PyTorch's
  static std::shared_ptr<gloo::transport::Device> createDeviceForHostname(const std::string& name, bool lazy);
};
}  // namespace c10d

namespace {

void check_pytorchs_gloo() {
  const auto device = c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1", false);
  const gloo::transport::Device& made = *device;
  Dl_info owner{};
  if (::dladdr(&typeid(made), &owner) != 0 && std::string(owner.dli_fname).ends_with("libtorch_cpu.so"))
    return;
  std::cerr << "PyTorch's Gloo device is not of libtorch's class\n";
  std::_Exit(1);
}

/// Checks before the library has used its Gloo, and after.
[[maybe_unused]] const int registered = (check_pytorchs_gloo(), std::atexit(check_pytorchs_gloo));

}  // namespace
