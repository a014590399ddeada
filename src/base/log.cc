#include "base/log.h"

#include <cstdio>

#include "base/config.h"
#include "base/names.h"
#include "base/thread.h"

namespace collectives::detail {

void Logger::write(LogLevel importance, std::string_view message) const noexcept {
  if (importance > level || importance <= LogLevel::off) return;
  if (sink) {
    try {
      const std::lock_guard lock(sink->mutex);
      return sink->callback(importance, message);
    } catch (...) {
      return;  // there is nowhere to report it
    }
  }
  const SigpipeGuard guard;
  const char* name = name_in(log_level_names, importance).begin();  // the names are literals
  const int length = static_cast<int>(message.size());
  if (rank < 0) {
    std::fprintf(stderr, "[collectives %s] %.*s\n", name, length, message.begin());
  } else {
    std::fprintf(stderr, "[collectives %s, rank %d] %.*s\n", name, rank, length, message.begin());
  }
}

}  // namespace collectives::detail
