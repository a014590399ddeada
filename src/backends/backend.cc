#include "backends/backend.h"

#include <fmt/core.h>

#include "backends/cpu/cpu_backend.h"

namespace collectives::detail {

std::unique_ptr<Backend> Backend::split(const SplitRanks& /*lists*/, const BackendRequest& request,
                                        Watch* child, Watch& /*parent*/) {
  return child == nullptr ? nullptr : make_backend(request, *child);
}

std::string why_unavailable(const BackendRequest& request, std::span<const Member> members,
                            std::span<const int> world_ranks) {
  if (request.kind == BackendKind::nccl) {
    return request.for_device_group ? "the nccl backend is not part of this build"
                                    : "nccl cannot serve a CPU group. Use auto, shm or gloo.";
  }
  for (const int other : world_ranks) {
    if (request.kind == BackendKind::shm && members[other].host != members[world_ranks[0]].host) {
      return fmt::format(
          "the shm backend needs all ranks on one host, but {} and {} share no memory. Use auto or gloo.",
          describe_process(members, world_ranks[0]), describe_process(members, other));
    }
  }
  return {};
}

std::unique_ptr<Backend> make_backend(const BackendRequest& request, Watch& watch) {
  const Team& team = watch.team();
  const std::string reason = why_unavailable(request, team.plane()->world().members, team.world_ranks());
  if (!reason.empty()) watch.fail({.code = ErrorCode::unavailable, .cause = reason});
  return std::make_unique<CpuBackend>(request.kind, watch);
}

}  // namespace collectives::detail
