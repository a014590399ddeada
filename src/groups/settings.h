#pragma once

#include <collectives/group.h>

#include <memory>
#include <string>

#include "backends/backend.h"
#include "call/tracer.h"

namespace collectives::detail {

/// A coordinator's options with nothing left unset, and what it inherits from its world.
struct Settings {
  std::string name;
  BackendKind cpu_backend = BackendKind::automatic;
  BackendKind device_backend = BackendKind::automatic;
  Milliseconds timeout{};
  Device device = Device::cpu();
  /// As in BackendRequest. The text lasts for as long as the process.
  bool has_gpus = false;
  std::string_view why_cpu{};
  std::shared_ptr<Tracer> tracer{};
  std::shared_ptr<ChannelProvider> cpu_channels{};
  std::shared_ptr<ChannelProvider> device_channels{};
  /// Whether the job's first store is likely to be there still. See count_votes().
  bool store_breaks_ties = false;

  /// These settings with what `options` sets, which must be valid.
  Settings with(const GroupOptions& options, std::string default_name) const;
  BackendRequest request(bool for_device_group) const {
    return {for_device_group ? device_backend : cpu_backend,  for_device_group, device, has_gpus, why_cpu,
            for_device_group ? device_channels : cpu_channels};
  }
};

/// Throws invalid_argument.
void validate(const GroupOptions& options);
/// What ranks must agree on, as in `, name "tp", timeout 5 s`; empty if nothing is set. It leaves out a
/// GPU's number, which is each rank's own.
std::string describe(const GroupOptions& options);

}  // namespace collectives::detail
