// Choosing devices and backends, splitting, streams and graphs.
#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <thread>

#include "backends/gpu_report.h"
#include "backends/staging/staging_backend.h"
#include "gpu/fixture.h"
#include "groups/group.h"
#include "support/scratch.h"
#include "support/spy_backend.h"

namespace collectives::test {
namespace {

ON_BOTH_RIGS(GpuGroups);

TEST_P(GpuGroups, ASplitIntoOneListOfBoth) {
  run({}, [](GpuRank& self) {
    GroupCoordinator child = *self.world.split_group({{0, 1}});
    EXPECT_EQ(child.device_group().backend_name(), "nccl");
    self.expect_sum(child.device_group());
    self.expect_sum(child.cpu_group());
  });
}

TEST_P(GpuGroups, ASplitIntoPairsIsTwoBackendSplitsWithTheSameArguments) {
  run({.ranks = 4}, [](GpuRank& self) {
    std::vector<std::string> splits;
    note_splits(self.world, splits);
    GroupCoordinator pair = *self.world.split_group({{0, 1}, {2, 3}});
    EXPECT_EQ(pair.size(), 2);
    EXPECT_EQ(pair.ranks(), (self.rank < 2 ? std::vector{0, 1} : std::vector{2, 3}));
    EXPECT_EQ(pair.device_group().backend_name(), "nccl");
    self.expect_sum(pair.device_group());
    self.expect_sum(pair.cpu_group());

    EXPECT_EQ(splits, (std::vector<std::string>{"device {0, 1} {2, 3}", "cpu {0, 1} {2, 3}"}));
    if (GetParam() == Rig::stand_in) {
      EXPECT_EQ(calls_to("ncclCommSplit"), 1);
      EXPECT_EQ(calls_to("ncclCommInitRankConfig"), 1);
    }
  });
}

TEST_P(GpuGroups, ChildrenKeepTheirOrderAndMayLeaveRanksOut) {
  run({.ranks = 3}, [](GpuRank& self) {
    const Floats outstanding(8, 1);
    self.world.all_reduce(outstanding, sum, self.on);
    if (auto child = self.world.split_group({{2, 0}})) {
      const Floats data(8, static_cast<float>(self.rank));
      child->broadcast(data, 0, self.on);
      child->synchronize();
      EXPECT_TRUE(data.all_are(2));
      GroupCoordinator alone = *child->split_group({{0}, {1}});
      self.expect_sum(alone);
    }
    GroupCoordinator staged = *self.world.split_group({{0, 1, 2}}, {.device_backend = BackendKind::shm});
    EXPECT_EQ(staged.device_group().backend_name(), "shm");
    self.expect_sum(staged);
    if (self.rank != 0) {
      GroupCoordinator fresh = staged.new_group({2, 1}, "fresh", {.device_backend = BackendKind::nccl});
      EXPECT_EQ(fresh.device_group().backend_name(), "nccl");
      self.expect_sum(fresh);
    }
    self.expect_sum(self.world);
  });
}

TEST_P(GpuGroups, CallsAreOrderedOnTheStreamAndTheirDeadlineStartsThere) {
  run({}, [](GpuRank& self) {
    self.expect_sum(self.world);
    const Floats data(8, 1);
    {
      const Gate gate(self.on.stream);
      for (int call = 0; call < 5; ++call) self.world.all_reduce(data, sum, self.within(1s));
      std::this_thread::sleep_for(1700ms);
      EXPECT_TRUE(data.all_are(1));
      stage::meet(0, 2);
    }
    self.world.synchronize();
    EXPECT_TRUE(data.all_are(32));
  });
}

TEST_P(GpuGroups, WorkOrdersAnotherStreamAndFinishesByItself) {
  run({}, [](GpuRank& self) {
    const Floats data(8, static_cast<float>(self.rank));
    const auto start = [&] {
      return self.rank == 1 ? self.world.isend(data, 0, 0, self.on) : self.world.irecv(data, 1, 0, self.on);
    };
    start().wait();
    const detail::OwnedStream other = cuda().make_stream();
    const detail::Event after = cuda().make_event(false);
    std::promise<void> finished;
    std::optional<Gate> gate(std::in_place, self.on.stream);
    Work work = start();
    work.on_completion([&](const std::exception_ptr&) { finished.set_value(); });
    work.wait(other.get());
    cuda().record(after, other.get());
    EXPECT_FALSE(work.wait_for(20ms));
    EXPECT_FALSE(cuda().has_happened(after));
    gate.reset();
    finished.get_future().wait();
    cuda().synchronize(other.get());
    EXPECT_TRUE(data.all_are(1));
  });
}

TEST_P(GpuGroups, AGraphReplaysItsCallsAndDoesNotHoldUpDestruction) {
  run({}, [](GpuRank& self) {
    std::optional<GroupCoordinator> group = self.world.split_group({{0, 1}});
    EXPECT_TRUE(group->device_group().supports_capture());
    Floats data(8, 1);
    const Floats copy(8, 0);
    const auto calls = [&] {
      group->all_reduce(data, sum, self.on);
      group->device_group().barrier(self.on);
      (self.rank == 0 ? group->isend(data, 1, 0, self.on) : group->irecv(copy, 0, 0, self.on))
          .wait(self.on.stream);
    };
    calls();
    group->synchronize();
    // The watchdog follows this call during the capture, which it must not disturb.
    group->all_reduce(data, sum, self.on);
    const Graph graph(self.on.stream, calls);
    group->synchronize(self.on.stream);
    EXPECT_TRUE(data.all_are(4));
    for (int replay = 0; replay < 3; ++replay) graph.replay();
    group->synchronize(self.on.stream);
    EXPECT_TRUE(data.all_are(32) && copy.all_are(self.rank == 0 ? 0 : 32));
    self.expect_sum(*group);
    group.reset();
  });
}

TEST_P(GpuGroups, WhatABackendCannotDoIsRefusedAndTheGroupGoesOn) {
  run({}, [](GpuRank& self) {
    const auto refused = [](const std::string& text, const std::function<void()>& call) {
      expect_error(error_of(call), ErrorCode::invalid_argument, {}, {text});
    };
    const Floats data(8, 1);
    ProcessGroup& cpu = self.world.cpu_group();
    EXPECT_FALSE(cpu.supports_capture());
    refused("captured",
            [&] { const Graph graph(self.on.stream, [&] { cpu.all_reduce(data, sum, self.on); }); });
    refused("captured",
            [&] { const Graph graph(self.on.stream, [&] { self.world.synchronize(self.on.stream); }); });
    const Buffer elsewhere(Buffer(data).data(), 8, DataType::float32, Device::cuda(99));
    refused("CUDA device 99", [&] { self.world.all_reduce(elsewhere); });
    refused("CUDA device 99", [&] { cpu.send(elsewhere, 1 - self.rank); });
    refused("one exchange", [&] { self.world.isend(data, self.rank, 0, self.on).wait(); });
    self.expect_sum(self.world);
    self.expect_sum(cpu);
  });
}

// These need particular sets of GPUs, or count calls, so only the stand-in runs them.

Job seeing(const std::vector<std::string>& gpus, const std::string& backend = "auto") {
  return {.ranks = static_cast<int>(gpus.size()), .backend = backend, .variables = [=](int rank) {
            return Variables{{"STAND_IN_GPUS", gpus[rank]}, {"STAND_IN_FORBIDDEN_GPU", ""}};
          }};
}

TEST(StandInChoice, AutomaticTakesNcclOnlyIfEveryRankHasAGpuOfItsOwn) {
  const auto check = [](const Job& job, Device second, std::string_view backend) {
    run_job_on(Rig::stand_in, job, [&] {
      GroupCoordinator world = init();
      EXPECT_EQ(world.device(), world.rank() == 0 ? Device::cuda(0) : second);
      EXPECT_EQ(world.device_group().backend_name(), backend);
      EXPECT_EQ(world.cpu_group().backend_name(), "shm");
      const bool has_gpu = world.device().is_cuda();
      EXPECT_EQ(world.split_group({{0}, {1}})->device_group().backend_name(), has_gpu ? "nccl" : "shm");
    });
  };
  check(seeing({"0,1", "0,1"}), Device::cuda(1), "nccl");
  check(seeing({"5", "6"}), Device::cuda(0), "nccl");
  check(seeing({"5", "5"}), Device::cuda(0), "shm");
  check(seeing({"5", "none"}), Device::cpu(), "shm");
  // MIG slices, of one card and then of two.
  check(seeing({"100", "101"}), Device::cuda(0), "shm");
  check(seeing({"100", "110"}), Device::cuda(0), "nccl");
}

TEST(StandInChoice, WhatCannotRunIsUnavailableOnEveryRank) {
  const auto check = [](const Job& job, std::optional<Device> second, const std::vector<int>& culprits,
                        const std::string& text) {
    run_job_on(Rig::stand_in, job, [&] {
      const GroupOptions options{.device = testing::rank() == 1 ? second : std::nullopt};
      expect_error(error_of([&] { init(options); }), ErrorCode::unavailable, culprits, {text});
    });
  };
  check(seeing({"5", "5"}, "nccl"), {}, {}, "share GPU-");
  check(seeing({"5", "none"}, "nccl"), {}, {1}, "no CUDA-capable device");
  check(seeing({"none", "none"}, "nccl"), {}, {}, "no rank has one");
  check(seeing({"0,1", "0,1"}), Device::cuda(7), {1}, "CUDA device 7: the devices that it sees are 0 to 1");
  check(seeing({"none", "none"}, "shm"), Device::cuda(), {1}, "no CUDA-capable device");
}

TEST(StandInChoice, AChildWithABadOrAnotherDeviceDoesNotHoldUpItsSibling) {
  run_job_on(Rig::stand_in, {.ranks = 3}, [] {
    GpuRank self;
    const auto split = [&] {
      return *self.world.split_group({{0}, {1, 2}},
                                     {.device = Device::cuda(self.rank == 0 ? -1 : self.rank + 1)});
    };
    if (self.rank == 0) {
      expect_error(error_of(split), ErrorCode::unavailable, {0}, {"CUDA device -1"});
    } else {
      GroupCoordinator moved = split();
      EXPECT_EQ(moved.device_group().backend_name(), "nccl");
      const detail::DeviceScope scope(cuda(), self.rank + 1);
      const Floats data(8, 1);
      moved.all_reduce(data);
      moved.synchronize();
      EXPECT_TRUE(data.all_are(2));
    }
    self.expect_sum(self.world);
  });
}

TEST(StandInChoice, TheCpuAsDeviceLoadsNoCudaAndRefusesCudaBuffers) {
  run_job_on(Rig::stand_in, {.backend = "auto"}, [] {
    GroupCoordinator world = init({.device = Device::cpu()});
    std::vector<float> data = {1};
    const Buffer on_gpu(data.data(), 1, DataType::float32, Device::cuda());
    expect_error(error_of([&] { world.all_reduce(on_gpu); }), ErrorCode::invalid_argument, {},
                 {"Device::cpu()"});
    world.device_group().all_reduce(data);
    world.synchronize(Stream());
    EXPECT_EQ(data[0], 2);
    EXPECT_EQ(::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), nullptr);
  });
}

TEST(StandInChoice, TheReportListsEachGpu) {
  run_job_on(Rig::stand_in, seeing({"3,10"}), [] {
    const detail::GpuReport report = detail::gpu_report();
    EXPECT_EQ(report.problem + report.nccl.problem, "");
    EXPECT_TRUE(report.runtime.path.starts_with(STAND_IN_FOLDER) && report.nccl.version.starts_with("2."));
    ASSERT_EQ(report.gpus.size(), 2U);
    EXPECT_EQ(report.gpus[1].uuid, "GPU-00000000-0000-0000-0000-00000000000a");
  });
}

TEST(StandInChoice, ALibraryIsFoundInAPipWheel) {
  run_job_on(Rig::stand_in, {.ranks = 1}, [] {
    namespace fs = std::filesystem;
    const std::string soname = "libwheel.so.2";
    EXPECT_NE(detail::open_toolkit_library(soname).problem.find("LD_LIBRARY_PATH"), std::string::npos);
    const detail::Scratch environment;
    const fs::path folder = environment / "lib/python3.12/site-packages/nvidia/nccl/lib";
    fs::create_directories(folder);
    fs::create_symlink(STAND_IN_FOLDER "/libnccl.so.2", folder / soname);
    ::setenv("VIRTUAL_ENV", environment.path().c_str(), 1);
    detail::SharedLibrary library = detail::open_toolkit_library(soname);
    EXPECT_EQ(library.path, folder / soname);
    EXPECT_NE(library.symbol("ncclCommSplit"), nullptr);
    EXPECT_EQ(library.symbol("ncclNoSuchCall"), nullptr);
    EXPECT_NE(library.problem.find("lacks ncclNoSuchCall"), std::string::npos);
  });
}

TEST(StandInResources, CallsKeepTheCurrentDeviceAndAllIsGivenBack) {
  run_job_on(Rig::stand_in, {}, [] {
    cuda().set_device(testing::rank());
    const Floats data(3 * detail::staging_piece_bytes, 1);
    cuda().set_device(3);
    const long streams = calls_to("cudaStreamCreateWithFlags");
    {
      GroupCoordinator world = init();
      world.cpu_group().all_reduce(data);
      EXPECT_EQ(calls_to("pinned bytes"), 4 * detail::staging_piece_bytes);
      world.synchronize(Stream());
      const auto work = [&] {
        for (int call = 0; call < 20; ++call) {
          world.all_reduce(data.first(8), ReduceOp::max);
          world.synchronize();
        }
        return calls_to("cudaEventCreateWithFlags") + calls_to("cudaMallocAsync") +
               calls_to("cudaStreamSynchronize");
      };
      const long once_warm = work();
      EXPECT_EQ(work(), once_warm);
      world.split_group({{1, 0}})->all_reduce(data.first(8), ReduceOp::max);
      EXPECT_EQ(cuda().current_device(), 3);
    }
    EXPECT_EQ(cuda().current_device(), 3);
    for (const auto give_up = Clock::now() + 30s; calls_to("ncclCommDestroy") < 2 && Clock::now() < give_up;)
      std::this_thread::sleep_for(1ms);
    EXPECT_EQ(calls_to("ncclCommDestroy"), 2);
    EXPECT_EQ(calls_to("ncclCommAbort"), 0);
    EXPECT_EQ(calls_to("cudaFreeHost"), calls_to("cudaHostAlloc"));
    EXPECT_EQ(calls_to("cudaEventDestroy"), calls_to("cudaEventCreateWithFlags"));
    EXPECT_EQ(calls_to("cudaStreamDestroy"), calls_to("cudaStreamCreateWithFlags") - streams);
    EXPECT_TRUE(data.all_are(2));
  });
}

}  // namespace
}  // namespace collectives::test
