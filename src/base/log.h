#pragma once

#include <string_view>

namespace collectives::detail {

enum class LogLevel { off, error, warn, info, debug };

/// Writes whole lines to stderr. It is a value, so that each world has its own.
struct Logger {
  LogLevel level = LogLevel::warn;
  int rank = -1;  ///< Shown unless negative.

  void write(LogLevel importance, std::string_view message) const noexcept;
};

}  // namespace collectives::detail
