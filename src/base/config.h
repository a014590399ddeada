// Every COLLECTIVES_* variable that the library reads. docs/configuration.md describes them for users.
#pragma once

#include <collectives/types.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/log.h"

namespace collectives::detail {

inline constexpr auto log_level_names =
    std::to_array<std::string_view>({"off", "error", "warn", "info", "debug"});

struct Config {
  BackendKind cpu_backend = BackendKind::automatic;     ///< COLLECTIVES_CPU_BACKEND
  BackendKind device_backend = BackendKind::automatic;  ///< COLLECTIVES_DEVICE_BACKEND
  Milliseconds timeout = std::chrono::seconds(300);     ///< COLLECTIVES_TIMEOUT
  std::string interface_name;                           ///< COLLECTIVES_SOCKET_IFNAME
  std::string host_id;                                  ///< COLLECTIVES_HOST_ID
  std::string token;                                    ///< COLLECTIVES_TOKEN
  bool encrypt = true;                                  ///< COLLECTIVES_ENCRYPT
  LogLevel log_level = LogLevel::warn;                  ///< COLLECTIVES_LOG
  std::string trace_folder;                             ///< COLLECTIVES_TRACE
  std::string join;                                     ///< COLLECTIVES_JOIN
  std::string launcher_socket;                          ///< COLLECTIVES_LAUNCHER_SOCKET
  std::shared_ptr<LogSink> log_sink;                    ///< GroupOptions::log

  Logger logger(int rank) const noexcept { return {log_level, rank, log_sink}; }

  /// Throws invalid_argument for a bad value, naming the variable and what it allows.
  static Config from_environment();
};

/// A variable's value. An empty one counts as unset.
std::optional<std::string> environment_variable(const char* name);

}  // namespace collectives::detail
