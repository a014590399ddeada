#include "models/memory_use.h"

#include "base/limits.h"

namespace collectives::detail {

// getrusage() would also count what the process held before it executed this program.
std::size_t peak_resident_bytes() {
  return static_cast<std::size_t>(read_labelled_number("/proc/self/status", "VmHWM:").value_or(0)) * 1024;
}

}  // namespace collectives::detail
