#include "groups/settings.h"

#include <fmt/format.h>

#include "base/errors.h"
#include "base/names.h"
#include "base/text.h"
#include "call/validate.h"

namespace collectives::detail {

Settings Settings::with(const GroupOptions& options, std::string default_name) const {
  const auto kind = [&](std::optional<BackendKind> asked, BackendKind inherited) {
    return asked.value_or(options.channels ? BackendKind::automatic : inherited);
  };
  const auto channels = [&](std::optional<BackendKind> asked,
                            const std::shared_ptr<ChannelProvider>& inherited) {
    return asked ? nullptr : options.channels ? options.channels : inherited;
  };
  return {.name = options.name.empty() ? std::move(default_name) : std::string(options.name),
          .cpu_backend = kind(options.cpu_backend, cpu_backend),
          .device_backend = kind(options.device_backend, device_backend),
          .timeout = options.timeout.value_or(timeout),
          .device = options.device.value_or(device),
          .has_gpus = options.device ? options.device->is_cuda() : has_gpus,
          .why_cpu = options.device ? "the options ask for Device::cpu()" : why_cpu,
          .tracer = tracer,
          .cpu_channels = channels(options.cpu_backend, cpu_channels),
          .device_channels = channels(options.device_backend, device_channels),
          .store_breaks_ties = store_breaks_ties};
}

void validate(const GroupOptions& options) {
  if (options.timeout) validate_timeout(*options.timeout);
  if (options.channels) {
    const std::string_view name = options.channels->name();
    if (name.empty() || name == "shm+tcp" || std::ranges::count(backend_names, name) != 0)
      throw_invalid("the channels are called {}, but need a name that no built-in backend has", quote(name));
  }
  for (const auto& backend : {options.cpu_backend, options.device_backend}) {
    if (backend && static_cast<std::size_t>(*backend) >= backend_names.size()) {
      throw_invalid("the backend is {}, but must be one of: {}", static_cast<int>(*backend),
                    fmt::join(backend_names, ", "));
    }
  }
}

std::string describe(const GroupOptions& options) {
  std::string text;
  if (!options.name.empty()) text += ", name " + quote(options.name);
  if (options.cpu_backend) text += fmt::format(", cpu_backend {}", to_string(*options.cpu_backend));
  if (options.device_backend) text += fmt::format(", device_backend {}", to_string(*options.device_backend));
  if (options.channels) text += ", channels " + quote(options.channels->name());
  if (options.log) text += ", a log callback";
  if (options.timeout) {
    text += *options.timeout == no_timeout ? ", no timeout"
                                           : fmt::format(", timeout {} ms", options.timeout->count());
  }
  if (options.device) text += options.device->is_cpu() ? ", device cpu" : ", device cuda";
  return text;
}

}  // namespace collectives::detail
