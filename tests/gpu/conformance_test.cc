// The conformance suite on NCCL and through staging.
#include "backends/gpu_report.h"
#include "gpu/rig.h"
#include "testing/conformance/suite.h"

namespace collectives::test {

std::string obstacle_on(Rig rig, bool needs_nccl) {
  if (rig == Rig::stand_in) return "";
  if (detail::load_cuda().cuda == nullptr) return "This needs a real GPU: " + detail::load_cuda().problem;
  const std::string problem = needs_nccl ? detail::gpu_report().nccl.problem : "";
  return problem.empty() ? "" : "This needs NCCL: " + problem;
}

std::map<std::string, std::string> gpu_environment(Rig rig, int rank, int ranks, const std::string& backend) {
  std::map<std::string, std::string> variables = {{"COLLECTIVES_DEVICE_BACKEND", backend},
                                                  {"COLLECTIVES_SOCKET_IFNAME", "lo"},
                                                  {"COLLECTIVES_TIMEOUT", "60"},
                                                  {"NCCL_SOCKET_IFNAME", "lo"}};
  if (rig == Rig::stand_in) {
    variables.insert({{"LD_LIBRARY_PATH", STAND_IN_FOLDER}, {"STAND_IN_CONNECTS_LATE", "1"}});
    if (rank == 1) variables.emplace("STAND_IN_FORBIDDEN_GPU", "0");
  } else if (detail::load_cuda().device_count < ranks) {
    // NCCL then takes them for separate hosts. That is slow and unsupported, but its results are right.
    variables.insert({{"NCCL_HOSTID", "rank-" + std::to_string(rank)},
                      {"NCCL_NET", "Socket"},
                      {"NCCL_IB_DISABLE", "1"},
                      {"NCCL_P2P_DISABLE", "1"},
                      {"NCCL_SHM_DISABLE", "1"},
                      {"NCCL_NVLS_ENABLE", "0"}});
  }
  return variables;
}

const detail::Cuda& cuda() { return *detail::load_cuda().cuda; }

namespace {

using Group = Layout::Group;

class CudaMemory : public Memory {
 public:
  explicit CudaMemory(Device device) : device_(device) {
    cuda().set_device(device.index());
    stream_ = cuda().make_stream();
  }

  Device device() const override { return device_; }
  CallOptions options() const override { return {.stream = stream_.get()}; }
  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    const detail::DeviceScope scope(cuda(), device_.index());
    std::shared_ptr<std::byte> memory = cuda().allocate(bytes, stream_.get(), stream_.get());
    cuda().synchronize(stream_.get());
    return memory;
  }
  void upload(std::byte* to, ByteView from) override {
    cuda().copy(to, from.data(), from.size(), stream_.get());
  }
  Bytes download(const std::byte* from, std::size_t bytes) override {
    Bytes copy(bytes);
    cuda().copy(copy.data(), from, bytes, stream_.get());
    cuda().synchronize(stream_.get());
    return copy;
  }

 private:
  Device device_;
  detail::OwnedStream stream_;
};

/// The build has an emulation of the kernels wherever it has them.
constexpr bool has_kernels = sizeof(EMULATION_FOLDER) > 1;

enum class Buffers { cuda, cuda_on_even_ranks };

Layout layout(Rig rig, const std::string& name, const std::string& backend, const std::vector<int>& hosts,
              Group group, Buffers buffers) {
  const bool is_nccl = backend == "nccl";
  const auto environment = [=](int rank) {
    auto variables = gpu_environment(rig, rank, static_cast<int>(hosts.size()), is_nccl ? "nccl" : "tcp");
    if (rig == Rig::stand_in && has_kernels) variables["LD_LIBRARY_PATH"] = EMULATION_FOLDER;
    if (backend == "shm") variables["COLLECTIVES_DEVICE_BACKEND"] = "shm";
    variables["COLLECTIVES_HOST_ID"] = "host-" + std::to_string(hosts[rank]);
    return variables;
  };
  const auto memory = [=](GroupCoordinator& world) -> std::unique_ptr<Memory> {
    if (buffers == Buffers::cuda_on_even_ranks && world.rank() % 2 == 1) return make_cpu_memory(world);
    return std::make_unique<CudaMemory>(world.device());
  };
  return {.name = name,
          .hosts = hosts,
          .backend = backend,
          .environment = environment,
          .group = group,
          .memory = memory,
          .traits = {.has_tags = group == Group::cpu_group,
                     .has_bitwise = !is_nccl,
                     .has_cpu_precision = !is_nccl,
                     .has_kernels = has_kernels},
          .obstacle = [=] { return obstacle_on(rig, is_nccl); }};
}

Layout nccl(Rig rig, int ranks) {
  return layout(rig, "nccl", "nccl", std::vector(ranks, 0), Group::coordinator, Buffers::cuda);
}
Layout staged(Rig rig) { return layout(rig, "staged", "shm", {0, 0}, Group::coordinator, Buffers::cuda); }

std::vector<Layout> layouts(Rig rig) {
  return {nccl(rig, 3),
          layout(rig, "nccl_mixed", "nccl", {0, 0}, Group::device_group, Buffers::cuda_on_even_ranks),
          staged(rig),
          layout(rig, "staged_mixed", "shm+tcp", {0, 0, 1}, Group::cpu_group, Buffers::cuda_on_even_ranks)};
}

const ::testing::PrintToStringParamName layout_name;

INSTANTIATE_TEST_SUITE_P(StandIn, Conformance, ::testing::ValuesIn(layouts(Rig::stand_in)), layout_name);
INSTANTIATE_TEST_SUITE_P(StandIn, Numerics, ::testing::Values(nccl(Rig::stand_in, 3), staged(Rig::stand_in)),
                         layout_name);
INSTANTIATE_TEST_SUITE_P(Gpu, Conformance, ::testing::ValuesIn(layouts(Rig::hardware)), layout_name);
INSTANTIATE_TEST_SUITE_P(Gpu, Numerics, ::testing::Values(nccl(Rig::hardware, 3), staged(Rig::hardware)),
                         layout_name);
INSTANTIATE_TEST_SUITE_P(Gpu, LargeCounts, ::testing::Values(nccl(Rig::hardware, 2), staged(Rig::hardware)),
                         layout_name);

}  // namespace
}  // namespace collectives::test
