#include "base/config.h"

#include <charconv>
#include <cstdlib>

#include "base/errors.h"
#include "base/names.h"
#include "base/text.h"

namespace collectives::detail {
namespace {

template <class Value>
void read_choice(const char* name, std::span<const std::string_view> choices, Value& value) {
  if (const auto text = environment_variable(name)) {
    value = static_cast<Value>(parse_choice(name, *text, choices));
  }
}

Milliseconds parse_timeout(std::string_view text) {
  double seconds = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), seconds);
  if (error != std::errc() || end != text.end() || !(seconds > 0)) {
    throw_invalid("COLLECTIVES_TIMEOUT is {}, but must be a positive number of seconds, or inf", quote(text));
  }
  const std::chrono::duration<double> timeout(seconds);
  return timeout >= longest_timeout ? no_timeout
                                    : std::max(std::chrono::round<Milliseconds>(timeout), Milliseconds(1));
}

}  // namespace

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

Config Config::from_environment() {
  Config config;
  read_choice("COLLECTIVES_CPU_BACKEND", backend_names, config.cpu_backend);
  read_choice("COLLECTIVES_DEVICE_BACKEND", backend_names, config.device_backend);
  read_choice("COLLECTIVES_LOG", log_level_names, config.log_level);
  read_choice("COLLECTIVES_ENCRYPT", std::to_array<std::string_view>({"off", "on"}), config.encrypt);
  if (const auto text = environment_variable("COLLECTIVES_TIMEOUT")) config.timeout = parse_timeout(*text);
  config.interface_name = environment_variable("COLLECTIVES_SOCKET_IFNAME").value_or("");
  config.host_id = environment_variable("COLLECTIVES_HOST_ID").value_or("");
  config.token = environment_variable("COLLECTIVES_TOKEN").value_or("");
  config.trace_folder = environment_variable("COLLECTIVES_TRACE").value_or("");
  config.join = environment_variable("COLLECTIVES_JOIN").value_or("");
  if (config.join == "0") config.join.clear();
  config.launcher_socket = environment_variable("COLLECTIVES_LAUNCHER_SOCKET").value_or("");
  return config;
}

}  // namespace collectives::detail
