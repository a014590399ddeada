#include <fmt/core.h>
#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

#include "base/fd.h"
#include "fuzz/trace_script.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chooses the name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const collectives::detail::Fd file(::memfd_create("trace", MFD_CLOEXEC));
  collectives::detail::run_trace_script({reinterpret_cast<const char*>(data), size},
                                        fmt::format("/proc/self/fd/{}", file.get()));
  return 0;
}
