#include "command/devices.h"

#include <collectives/init.h>

#include <algorithm>

#include "base/config.h"
#include "base/limits.h"
#include "base/wire.h"
#include "command/program.h"
#include "cuda/runtime.h"

namespace collectives::tools {

int share_of_cores(GroupCoordinator& world) {
  const std::vector<std::vector<int>> cores = physical_cores();
  const std::vector<detail::CpuQuota> quotas = detail::cpu_quotas();
  const std::string host_name = world.rank_info(world.rank()).host_name;
  const auto sharers_of = [&](const auto& resource) {
    const std::string own = detail::encode(std::string_view(host_name), resource);
    return std::ranges::count(world.all_gather_bytes(own), own);
  };
  const auto share = std::ssize(cores) / sharers_of(cores);
  const auto under_quota = sharers_of(quotas);
  return std::max(static_cast<int>(quotas.empty() ? share : std::min(share, quotas[0].cores() / under_quota)),
                  1);
}

GroupCoordinator join_with(const StageDevice& wanted) {
  if (wanted.device == Device::cpu()) {
    // NCCL needs a GPU on every rank, even on one that computes on its CPU.
    const bool needs_gpu = detail::Config::from_environment().device_backend == BackendKind::nccl;
    return init({.device = needs_gpu ? std::nullopt : wanted.device});
  }
  // A rank whose GPU is missing joins without one, so that it can tell the others why it fails.
  const bool is_missing = wanted.device && wanted.device->index() >= detail::load_cuda().device_count;
  return init({.device = is_missing ? Device::cpu() : wanted.device});
}

compute::ComputeDevice open_stage_device(const StageDevice& wanted, Device of_group, int threads) {
  const compute::DeviceOptions options{.threads = threads};
  if (wanted.name == "auto") {
    try {
      return compute::ComputeDevice(of_group, options);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unavailable) throw;
      say(fmt::format("using the CPU: {}", error.what()));
      return compute::ComputeDevice(Device::cpu(), options);
    }
  }
  if (wanted.name == "cuda" && of_group.is_cuda()) return compute::ComputeDevice(of_group, options);
  return compute::ComputeDevice(wanted.name, options);
}

}  // namespace collectives::tools
