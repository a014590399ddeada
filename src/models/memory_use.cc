#include "models/memory_use.h"

#include <fstream>
#include <string>

namespace collectives::detail {
namespace {

std::size_t bytes_listed_in(const char* path, std::string_view label) {
  std::ifstream list(path);
  std::string word;
  while (list >> word && word != label) continue;
  std::size_t kibibytes = 0;
  list >> kibibytes;
  return kibibytes * 1024;
}

}  // namespace

// getrusage() would also count what the process held before it executed this program.
std::size_t peak_resident_bytes() { return bytes_listed_in("/proc/self/status", "VmHWM:"); }

std::size_t available_memory_bytes() { return bytes_listed_in("/proc/meminfo", "MemAvailable:"); }

}  // namespace collectives::detail
