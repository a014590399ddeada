#include "backends/backend.h"

#include <fmt/core.h>

#include <map>

#include "backends/cpu/cpu_backend.h"
#include "backends/gpu_report.h"
#include "backends/nccl/nccl_backend.h"
#include "backends/staging/staging_backend.h"
#include "base/hash.h"
#include "base/wire.h"
#include "bootstrap/host.h"
#include "channels/fabric/fabric_channels.h"
#include "channels/gloo/gloo_channels.h"
#include "cuda/runtime.h"

namespace collectives::detail {
namespace {

GpuDeviceReport describe_gpu(const Cuda& cuda, int index) {
  try {
    const GpuProperties gpu = cuda.properties(index);
    return {index,
            gpu.name,
            gpu.uuid,
            gpu.memory_bytes,
            gpu.compute_capability,
            gpu.prohibited ? "its compute mode prohibits using it" : ""};
  } catch (const Error& error) {
    return {index, {}, {}, 0, {}, error.what()};
  }
}

/// What a member tells the others about its device.
struct DeviceFacts {
  std::string uuid{};
  /// The machine and the PCI address, by which NCCL tells GPUs apart.
  std::string card{};
  /// Where NCCL has been told that ranks may share a GPU, what tells them apart.
  std::string alias{};
  std::string bad_device{};
  std::string no_nccl{};
  char moved = 0;
};

DeviceFacts own_facts(const BackendRequest& request, const Team& team) {
  if (request.device.is_cpu()) return {.no_nccl = fmt::format("has no GPU: {}", request.why_cpu)};
  const CudaInstallation& found = load_cuda();
  const int index = request.device.index();
  const auto unusable = [&](const std::string& why) {
    return DeviceFacts{.bad_device = fmt::format("cannot use CUDA device {}: {}", index, why)};
  };
  if (found.cuda == nullptr) return unusable(found.problem);
  if (index < 0 || index >= found.device_count) {
    return unusable(fmt::format("the devices that it sees are 0 to {}", found.device_count - 1));
  }
  const GpuDeviceReport gpu = describe_gpu(*found.cuda, index);
  if (!gpu.problem.empty()) return unusable(gpu.problem);
  DeviceFacts facts{.uuid = gpu.uuid};
  // Asked for by name, NCCL decides for itself whether it takes two slices of a card.
  if (request.kind == BackendKind::automatic)
    facts.card = identify_self(team.plane()->config()).machine + found.cuda->properties(index).pci_address;
  if (request.kind == BackendKind::nccl) {
    const bool may_share = environment_variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1";
    facts.alias = may_share ? std::to_string(team.rank()) : environment_variable("NCCL_HOSTID").value_or("");
  } else if (request.kind != BackendKind::automatic) {
    return facts;
  }
  if (!load_nccl().problem.empty()) facts.no_nccl = "cannot use NCCL: " + load_nccl().problem;
  return facts;
}

std::vector<DeviceFacts> swap_facts(const DeviceFacts& mine, Watch& watch) {
  constexpr std::uint64_t topic = hash_text("device");
  Team& team = watch.team();
  const std::string body =
      encode(mine.uuid, mine.card, mine.alias, mine.bad_device, mine.no_nccl, mine.moved);
  team.broadcast(topic, body);
  std::vector<DeviceFacts> all;
  for (int rank = 0; rank < team.size(); ++rank) {
    const std::string theirs = rank == team.rank() ? body : team.receive(rank, topic, watch).body;
    WireReader reader(theirs);
    all.push_back({reader.get<std::string>(), reader.get<std::string>(), reader.get<std::string>(),
                   reader.get<std::string>(), reader.get<std::string>(), reader.get<char>()});
  }
  return all;
}

std::string describe_member(const Team& team, int rank) {
  return describe_process(team.plane()->world().members, team.plane_ranks()[rank]);
}

/// Blames every member that has this problem, and quotes the first.
std::optional<Failure> find_problem(const Team& team, std::span<const DeviceFacts> facts,
                                    std::string DeviceFacts::* problem) {
  Failure failure{.code = ErrorCode::unavailable};
  for (int rank = 0; rank < team.size(); ++rank) {
    if ((facts[rank].*problem).empty()) continue;
    if (failure.culprits.empty()) failure.cause = describe_member(team, rank) + ' ' + facts[rank].*problem;
    failure.culprits.push_back(team.plane_ranks()[rank]);
  }
  return failure.culprits.empty() ? std::nullopt : std::optional(failure);
}

std::optional<Failure> find_shared_gpu(const Team& team, std::span<const DeviceFacts> facts) {
  std::map<std::string, int> users;
  for (int rank = 0; rank < team.size(); ++rank) {
    const DeviceFacts& gpu = facts[rank];
    const auto [user, is_new] = users.try_emplace(gpu.card.empty() ? gpu.uuid + gpu.alias : gpu.card, rank);
    if (is_new) continue;
    const bool is_sliced = facts[user->second].uuid != gpu.uuid;
    return Failure{
        .code = ErrorCode::unavailable,
        .cause = fmt::format("{} and {} share {}", describe_member(team, user->second),
                             describe_member(team, rank), is_sliced ? "a card, in MIG slices" : gpu.uuid)};
  }
  return std::nullopt;
}

}  // namespace

GpuReport gpu_report() {
  const auto summary = [](const SharedLibrary& library) {
    return LibraryReport{library.version, library.path, library.problem};
  };
  const CudaInstallation& found = load_cuda();
  GpuReport report{summary(found.driver), summary(found.runtime), summary(load_nccl()), {}, found.problem};
  for (int index = 0; index < found.device_count; ++index)
    report.gpus.push_back(describe_gpu(*found.cuda, index));
  return report;
}

std::shared_ptr<std::byte> Backend::allocate_shared(std::size_t bytes, Watch& /*watch*/) {
  const auto mapping = std::make_shared<Mapping>(make_memory_file(bytes), bytes, Mapping::Use::by_caller);
  return {mapping, mapping->data()};
}

std::shared_ptr<Completion> Backend::post_from_any(const Transfer& /*receive*/, const OnMatch& /*on_match*/,
                                                   Stream /*stream*/, Watch& /*watch*/) {
  throw_invalid("{} cannot receive from any rank", name());
}

std::unique_ptr<Backend> Backend::split(const SplitRanks& /*lists*/, const BackendRequest& request,
                                        Watch* child, Watch& /*parent*/) {
  return child == nullptr ? nullptr : make_backend(request, *child);
}

std::string why_unavailable(const BackendRequest& request, std::span<const Member> members,
                            std::span<const int> plane_ranks) {
  if (request.kind == BackendKind::nccl) {
    if (!request.for_device_group) return "nccl cannot serve a CPU group. Use auto.";
    if (!request.has_gpus) return fmt::format("nccl needs GPUs, but no rank has one: {}", request.why_cpu);
  }
  if (request.kind == BackendKind::gloo) return why_no_gloo();
  if (request.kind == BackendKind::fabric) return why_no_fabric();
  for (const int other : plane_ranks) {
    if (request.kind == BackendKind::shm && members[other].host != members[plane_ranks[0]].host) {
      return fmt::format(
          "the shm backend needs all ranks on one host, but {} and {} share no memory. Use auto or tcp.",
          describe_process(members, plane_ranks[0]), describe_process(members, other));
    }
  }
  return {};
}

DeviceChoice choose_for_devices(const BackendRequest& request, Device before, Watch& watch) {
  if (!request.has_gpus || !request.for_device_group) return {};
  const Team& team = watch.team();
  DeviceFacts mine = own_facts(request, team);
  mine.moved = static_cast<char>(request.device != before);
  const std::vector<DeviceFacts> facts = swap_facts(mine, watch);
  if (auto bad = find_problem(team, facts, &DeviceFacts::bad_device)) return {.objection = std::move(bad)};
  if (request.kind != BackendKind::nccl && request.kind != BackendKind::automatic) return {};

  std::optional<Failure> obstacle = find_problem(team, facts, &DeviceFacts::no_nccl);
  if (!obstacle) obstacle = find_shared_gpu(team, facts);
  if (!obstacle) return {.nccl = true, .anyone_moved = std::ranges::any_of(facts, &DeviceFacts::moved)};
  obstacle->cause = "nccl needs NCCL and a GPU of its own on every rank, but " + obstacle->cause;
  if (request.kind == BackendKind::nccl) return {.objection = std::move(obstacle)};
  team.plane()->logger().write(LogLevel::info, obstacle->cause);
  return {};
}

std::unique_ptr<Backend> make_chosen_backend(const DeviceChoice& choice, const BackendRequest& request,
                                             Watch& watch) {
  if (choice.objection) watch.fail(*choice.objection);
  if (choice.nccl) return make_nccl_backend(request.device, watch);
  Team& team = watch.team();
  const std::string reason = why_unavailable(request, team.plane()->world().members, team.plane_ranks());
  if (!reason.empty()) watch.fail({.code = ErrorCode::unavailable, .cause = reason});
  std::unique_ptr<Backend> cpu = std::make_unique<CpuBackend>(request, watch);
  return request.has_gpus ? with_staging(std::move(cpu), request.device, team) : std::move(cpu);
}

std::unique_ptr<Backend> make_backend(const BackendRequest& request, Watch& watch) {
  return make_chosen_backend(choose_for_devices(request, request.device, watch), request, watch);
}

}  // namespace collectives::detail
