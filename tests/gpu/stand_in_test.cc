// The stand-in is only worth running against if it punishes each mistake that NCCL and CUDA forbid. Each
// test makes one, in a child process that plays two ranks, and expects that process to end.
#include <gtest/gtest.h>
#include <nccl.h>

#include <array>
#include <cstdlib>
#include <future>
#include <thread>

#include "gpu/stand_in/hooks.h"

namespace {

using namespace std::chrono_literals;

ncclResult_t settle(ncclComm_t comm) {
  ncclResult_t state = ncclInProgress;
  while (state == ncclInProgress) {
    ncclCommGetAsyncError(comm, &state);
    std::this_thread::yield();
  }
  return state;
}

struct Rank {
  ncclResult_t reduce(std::size_t count = 1) const {
    return ncclAllReduce(data, data, count, ncclFloat32, ncclSum, comm, stream);
  }
  void launch(std::size_t count = 1) const {
    reduce(count);
    settle(comm);
  }

  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  void* data = nullptr;
};

using Pair = std::array<Rank, 2>;

Pair make_pair(int second_device = 1) {
  Pair pair;
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  for (const int rank : {1, 0}) {
    cudaSetDevice(rank * second_device);
    cudaStreamCreateWithFlags(&pair[rank].stream, cudaStreamNonBlocking);
    cudaMallocAsync(&pair[rank].data, 8, pair[rank].stream);
    ncclCommInitRankConfig(&pair[rank].comm, 2, id, rank, &config);
  }
  for (const Rank& rank : pair) settle(rank.comm);
  return pair;
}

[[noreturn]] void report(const char* finding) {
  (void)std::fputs(finding, stderr);
  std::_Exit(1);
}

/// Ends the process either way. A loaded machine cannot make `call` return, so a short wait will do.
[[noreturn]] void report_if_stuck(const std::function<void()>& call,
                                  std::chrono::milliseconds patience = 100ms) {
  std::future<void> returned = std::async(std::launch::async, call);
  report(returned.wait_for(patience) == std::future_status::ready ? "it returns" : "it hangs");
}

[[noreturn]] void report_if_stream_is_stuck(const Rank& rank, std::chrono::milliseconds patience = 100ms) {
  report_if_stuck([&] { cudaStreamSynchronize(rank.stream); }, patience);
}

cudaGraph_t capture_call(const Rank& rank) {
  cudaGraph_t graph = nullptr;
  cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeGlobal);
  rank.launch();
  cudaStreamEndCapture(rank.stream, &graph);
  return graph;
}

void send_then_receive(bool in_one_group) {
  const Pair pair = make_pair();
  for (const int rank : {0, 1}) {
    const auto& [comm, stream, data] = pair[rank];
    if (in_one_group) ncclGroupStart();
    ncclSend(data, 4, ncclUint8, 1 - rank, comm, stream);
    settle(comm);
    ncclRecv(static_cast<char*>(data) + 4, 4, ncclUint8, 1 - rank, comm, stream);
    if (in_one_group) ncclGroupEnd();
    settle(comm);
  }
  report_if_stream_is_stuck(pair[0], in_one_group ? 30s : 100ms);
}

void keep_launch_order() { ::setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 1); }

void abort_two(bool in_one_group) {
  keep_launch_order();
  const std::array stuck = {make_pair()[0], make_pair()[0]};
  for (const Rank& rank : stuck) rank.launch();
  const auto abort_both = [&] {
    if (in_one_group) ncclGroupStart();
    for (const Rank& rank : stuck) ncclCommAbort(rank.comm);
    if (in_one_group) ncclGroupEnd();
  };
  report_if_stuck(abort_both, in_one_group ? 30s : 100ms);
}

void use_two_communicators(bool in_one_order) {
  keep_launch_order();
  const std::array pairs = {make_pair(), make_pair()};
  for (const int turn : {0, 1}) {
    pairs[turn][0].launch();
    pairs[in_one_order ? turn : 1 - turn][1].launch();
  }
  report_if_stream_is_stuck(pairs[0][0], in_one_order ? 30s : 100ms);
}

struct Mistake {
  const char* name;
  const char* outcome;
  void (*make)();
};

std::ostream& operator<<(std::ostream& stream, const Mistake& mistake) { return stream << mistake.name; }

const std::vector<Mistake> mistakes = {
    {"TouchingDeviceMemory", "", [] { *static_cast<volatile char*>(make_pair()[0].data) = 1; }},
    {"HostMemoryForAKernel", "not the device's",
     [] {
       Rank rank = make_pair()[0];
       rank.data = &rank;
       rank.launch();
       cudaStreamSynchronize(rank.stream);
     }},
    {"ACallWhileInProgress", "still in progress",
     [] {
       const Rank rank = make_pair()[0];
       if (rank.reduce() == ncclInProgress) rank.reduce();
     }},
    {"StreamWorkWhileInProgress", "put on a stream",
     [] {
       const Rank rank = make_pair()[0];
       if (rank.reduce() == ncclInProgress) cudaStreamSynchronize(rank.stream);
     }},
    {"AbortingABlockingCommunicator", "blocking communicator",
     [] {
       ncclUniqueId id;
       ncclComm_t comm = nullptr;
       ncclGetUniqueId(&id);
       ncclCommInitRankConfig(&comm, 1, id, 0, nullptr);
       ncclCommAbort(comm);
     }},
    {"AbortingUnderAnotherThread", "two threads|after it was aborted",
     [] {
       const Rank rank = make_pair()[0];
       std::thread polling([&] {
         for (;;) settle(rank.comm);
       });
       ncclCommAbort(rank.comm);
       polling.join();
     }},
    {"AbortingOneByOne", "it hangs", [] { abort_two(false); }},
    {"ControlAbortingTogether", "it returns", [] { abort_two(true); }},
    {"ASplitThatARankSkips", "it hangs",
     [] {
       ncclComm_t parent = make_pair()[0].comm;
       ncclComm_t child = nullptr;
       ncclCommSplit(parent, 0, 0, &child, nullptr);
       report_if_stuck([&] { settle(parent); });
     }},
    {"UsingAChildBeforePollingItsParent", "it comes later",
     [] {
       const Pair pair = make_pair();
       std::array<ncclComm_t, 2> children{};
       ncclCommSplit(pair[0].comm, 0, 0, children.data(), nullptr);
       const bool was_null = children[0] == nullptr;
       ncclCommSplit(pair[1].comm, NCCL_SPLIT_NOCOLOR, 0, &children[1], nullptr);
       settle(pair[0].comm);
       if (was_null && children[0] != nullptr) report("it comes later");
     }},
    {"ASplitWithWorkOutstanding", "work outstanding",
     [] {
       const Rank rank = make_pair()[0];
       ncclComm_t child = nullptr;
       rank.launch();
       ncclCommSplit(rank.comm, 0, 0, &child, nullptr);
     }},
    {"DestroyingWithoutFinalising", "before it was finalised", [] { ncclCommDestroy(make_pair()[0].comm); }},
    {"DestroyingWithoutPolling", "before it was finalised",
     [] {
       ncclComm_t comm = make_pair()[0].comm;
       ncclCommFinalize(comm);
       ncclCommDestroy(comm);
     }},
    {"DestroyingUnderAGraph", "it hangs",
     [] {
       const Rank rank = make_pair()[0];
       capture_call(rank);
       ncclCommFinalize(rank.comm);
       settle(rank.comm);
       report_if_stuck([&] { ncclCommDestroy(rank.comm); });
     }},
    {"AbortingUnderAGraph", "it hangs",
     [] {
       const Rank rank = make_pair()[0];
       capture_call(rank);
       report_if_stuck([&] { ncclCommAbort(rank.comm); });
     }},
    {"ShrinkingAfterAFault", "the old error",
     [] {
       const Pair pair = make_pair();
       ncclComm_t child = nullptr;
       stand_in_break_communicator();
       if (ncclCommShrink(pair[1].comm, nullptr, 0, &child, nullptr, 0) == ncclSystemError)
         report("the old error");
     }},
    {"WaitingForAFailedCall", "it hangs",
     [] {
       const Pair pair = make_pair();
       pair[1].launch();
       stand_in_break_communicator();
       pair[0].launch();
       report_if_stream_is_stuck(pair[1]);
     }},
    {"QueryingAnEventDuringACapture", "ruins a capture",
     [] {
       cudaEvent_t event = nullptr;
       cudaEventCreateWithFlags(&event, 0);
       cudaStreamBeginCapture(make_pair()[0].stream, cudaStreamCaptureModeGlobal);
       std::thread(cudaEventQuery, event).join();
     }},
    {"ABitwiseReduction", "refused",
     [] {
       const auto [comm, stream, data] = make_pair()[0];
       if (ncclAllReduce(data, data, 1, ncclInt32, ncclNumOps, comm, stream) == ncclInvalidArgument)
         report("refused");
     }},
    {"AZeroCountAsABarrier", "it returns",
     [] {
       const Rank rank = make_pair()[0];
       rank.launch(0);
       report_if_stream_is_stuck(rank, 30s);
     }},
    {"DifferentCounts", "calls that disagree",
     [] {
       const Pair pair = make_pair();
       pair[0].launch(1);
       pair[1].launch(2);
       cudaStreamSynchronize(pair[0].stream);
     }},
    {"TrustingTheAverage", "inexact",
     [] {
       // Half of the smallest float rounds to zero before anything is added.
       const Pair pair = make_pair();
       float value = std::numeric_limits<float>::denorm_min();
       for (const auto& [comm, stream, data] : pair) {
         cudaMemcpyAsync(data, &value, sizeof value, cudaMemcpyDefault, stream);
         ncclAllReduce(data, data, 1, ncclFloat32, ncclAvg, comm, stream);
         settle(comm);
       }
       cudaMemcpyAsync(&value, pair[0].data, sizeof value, cudaMemcpyDefault, pair[0].stream);
       if (value == 0) report("inexact");
     }},
    {"DependentTransfersApart", "it hangs", [] { send_then_receive(false); }},
    {"ControlDependentTransfersTogether", "it returns", [] { send_then_receive(true); }},
    {"CommunicatorsInDifferentOrders", "it hangs", [] { use_two_communicators(false); }},
    {"ControlCommunicatorsInOneOrder", "it returns", [] { use_two_communicators(true); }},
    {"CommunicatorsAtOnceWithoutImplicitOrder", "NCCL_LAUNCH_ORDER_IMPLICIT",
     [] {
       for (const Rank& rank : {make_pair()[0], make_pair()[0]}) rank.launch();
     }},
    {"LaunchingFromTwoThreads", "race to launch",
     [] {
       const std::array ranks = {make_pair()[0], make_pair()[0]};
       if (ranks[0].reduce() == ncclInProgress) std::thread([&] { ranks[1].launch(); }).join();
     }},
    {"ThePerThreadStream", "per-thread stream",
     [] {
       Rank rank = make_pair()[0];
       rank.stream = cudaStreamPerThread;
       rank.launch();
     }},
    {"ACallWithoutChoosingADevice", "a context was made",
     [] {
       ::setenv("STAND_IN_FORBIDDEN_GPU", "0", 1);
       cudaEvent_t event = nullptr;
       cudaSetDevice(1);
       cudaEventCreateWithFlags(&event, 0);
       std::thread(cudaEventQuery, event).join();
     }},
    {"TwoSlicesOfOneCard", "refused",
     [] {
       ::setenv("STAND_IN_GPUS", "100,101", 1);
       if (settle(make_pair()[0].comm) == ncclInvalidUsage) report("refused");
     }},
    {"TwoRanksOnOneGpu", "refused",
     [] {
       if (settle(make_pair(0)[0].comm) == ncclInvalidUsage) report("refused");
     }},
};

class StandInDeathTest : public ::testing::TestWithParam<Mistake> {};

TEST_P(StandInDeathTest, Punishes) { EXPECT_DEATH(GetParam().make(), GetParam().outcome); }

INSTANTIATE_TEST_SUITE_P(Rules, StandInDeathTest, ::testing::ValuesIn(mistakes),
                         ::testing::PrintToStringParamName());

}  // namespace
