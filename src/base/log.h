#pragma once

#include <collectives/types.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string_view>

namespace collectives::detail {

/// The application's callback for one world.
struct LogSink {
  using Callback = std::function<void(LogLevel, std::string_view)>;

  explicit LogSink(Callback function) : callback(std::move(function)) {}

  Callback callback;
  std::mutex mutex;
};

/// Writes whole lines to its sink, or else to stderr. It is a value, so that each world has its own.
struct Logger {
  LogLevel level = LogLevel::warn;
  int rank = -1;  ///< Shown on stderr unless negative.
  std::shared_ptr<LogSink> sink{};

  void write(LogLevel importance, std::string_view message) const noexcept;
};

}  // namespace collectives::detail
