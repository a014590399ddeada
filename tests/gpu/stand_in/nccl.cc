// NCCL's API, with its rules about threads, order and non-blocking communicators enforced. With
// STAND_IN_CONNECTS_LATE set, a call that first uses a connection stays in progress until its peers call too.
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <utility>

#include "gpu/stand_in/device.h"
#include "gpu/stand_in/hooks.h"
#include "gpu/stand_in/kernels.h"

using namespace stand_in;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

struct ncclComm {
  ncclComm(const std::string& name, int rank, int size, int device, bool is_blocking)
      : fabric(name, rank, size, device), blocking(is_blocking) {}

  Fabric fabric;
  const bool blocking;
  std::atomic<int> threads_inside{0};
  std::atomic<bool> gone{false};
  bool finalized = false;
  int splits = 0;
  unsigned launches = 0;
  Marker last_kernel;
  std::atomic<bool> kernel_running{false};  // a graph's too
  /// Each graph that has captured it holds a copy.
  std::shared_ptr<int> graphs = std::make_shared<int>();

  // A call is in progress until it has been polled for: its job has ended, or its launch has been made.
  bool in_progress = false;
  std::atomic<bool> job_running{false};
  int polls_left = 0;
  std::vector<Call> pending;
  std::function<void()> launch;
  cudaStream_t launch_stream = nullptr;
  /// The thread whose launch is in progress, if any.
  std::atomic<std::thread::id> launcher{};
};

namespace {

struct Registry {
  std::mutex mutex;
  std::list<ncclComm> communicators;  // kept, so that a use after the end is caught
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

ncclComm_t make_communicator(const std::string& name, int rank, int size, int device, bool blocking) {
  const std::lock_guard lock(registry().mutex);
  return &registry().communicators.emplace_back(name, rank, size, device, blocking);
}

struct Group {
  int depth = 0;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Call> calls;
  std::vector<ncclComm_t> aborts;
};
thread_local Group group;

class Inside {
 public:
  explicit Inside(ncclComm_t comm) : comm_(comm) {
    if (comm->gone) broken_rule("a communicator was used after it was aborted or destroyed");
    if (comm->threads_inside++ != 0) broken_rule("two threads are inside NCCL on one communicator");
  }
  ~Inside() { --comm_->threads_inside; }

 private:
  ncclComm_t comm_;
};

void require_idle(ncclComm_t comm) {
  if (comm->in_progress) broken_rule("a call was made while the last one is still in progress");
  if (comm->finalized) broken_rule("a call was made after ncclCommFinalize");
}

ncclResult_t run_job(ncclComm_t comm, std::function<void()> job) {
  if (comm->blocking) {
    job();
    return comm->fabric.error;
  }
  comm->in_progress = true;
  comm->job_running = true;
  std::thread([comm, job = std::move(job)] {
    job();
    comm->job_running = false;
  }).detach();
  return ncclInProgress;
}

/// Refuses two ranks on one card, even in MIG slices of their own, unless they claim to be on different
/// hosts.
void form(ncclComm_t comm) {
  Fabric& fabric = comm->fabric;
  cudaDeviceProp gpu{};
  cudaGetDeviceProperties(&gpu, fabric.device);
  const char* const host = std::getenv("NCCL_HOSTID");
  std::vector<std::string> places;
  if (!fabric.connect() ||
      !fabric.gather(std::to_string(gpu.pciBusID) + ' ' + (host != nullptr ? host : ""), places))
    return;
  if (std::set(places.begin(), places.end()).size() != places.size()) fabric.error = ncclInvalidUsage;
}

/// Freeing a communicator waits for the whole device, and for the graphs that captured it.
void reclaim(ncclComm_t comm) {
  const auto wait_while = [](const auto& condition) {
    while (condition()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  };
  wait_while([&] { return comm->job_running.load(); });
  await(last_kernel(comm->fabric.device));
  comm->fabric.flush();
  wait_while([&] { return comm->graphs.use_count() > 1; });
  comm->fabric.close();
}

bool is_connected(ncclComm_t comm) {
  static const bool connects_late = std::getenv("STAND_IN_CONNECTS_LATE") != nullptr;
  return !connects_late || comm->blocking || comm->fabric.have_met(comm->pending);
}

/// The rules for several communicators on one device. NCCL reads its variables once.
void require_turn(ncclComm_t comm) {
  static const bool keeps_launch_order = [] {
    const char* const value = std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    return value != nullptr && std::string_view(value) == "1";
  }();
  const std::lock_guard lock(registry().mutex);
  for (const ncclComm& other : registry().communicators) {
    if (&other == comm || other.gone || other.fabric.device != comm->fabric.device) continue;
    const std::thread::id launcher = other.launcher;
    if (launcher != std::thread::id() && launcher != std::this_thread::get_id())
      broken_rule("two threads race to launch on one device");
    if (!keeps_launch_order && other.last_kernel && !*other.last_kernel)
      broken_rule("two communicators are in use at once without NCCL_LAUNCH_ORDER_IMPLICIT");
  }
  comm->launcher = std::this_thread::get_id();
}

ncclResult_t launch(ncclComm_t comm, cudaStream_t stream, std::vector<Call> calls) {
  const Inside inside(comm);
  require_idle(comm);
  if (comm->fabric.error != ncclSuccess) return comm->fabric.error;
  const auto to_self = [&](bool is_send) {
    return std::ranges::count_if(calls, [&](const Call& call) {
      return call.peer == comm->fabric.rank && (call.in != nullptr) == is_send;
    });
  };
  if (to_self(true) != to_self(false)) return ncclInvalidUsage;
  require_turn(comm);
  comm->pending = calls;
  comm->launch = [comm, stream, calls = std::move(calls)] {
    const auto kernel = [comm, calls] {
      comm->kernel_running = true;
      comm->fabric.run(calls);
      comm->kernel_running = false;
    };
    const Marker end = launch_kernel(stream, kernel, comm->graphs);
    const std::lock_guard lock(registry().mutex);
    if (end) comm->last_kernel = end;
    comm->launcher = std::thread::id();
  };
  comm->polls_left = comm->blocking ? 0 : static_cast<int>(++comm->launches % 4);
  if (is_connected(comm) && comm->polls_left == 0) {
    std::exchange(comm->launch, nullptr)();
    return ncclSuccess;
  }
  comm->in_progress = true;
  set_launch_pending(comm->launch_stream = stream, true);
  return ncclInProgress;
}

ncclResult_t add(ncclComm_t comm, cudaStream_t stream, const Call& call) {
  if (device_of(stream) != comm->fabric.device)
    broken_rule("the stream is on another device than the communicator");
  if (call.label.op >= ncclNumOps || call.label.root >= comm->fabric.size) return ncclInvalidArgument;
  if (call.label.count == 0) return ncclSuccess;
  if (stream == cudaStreamPerThread && !comm->blocking)
    broken_rule(
        "a non-blocking communicator launches from its own thread, whose per-thread stream is another");
  stream = resolve(stream);
  if (group.depth == 0) return launch(comm, stream, {call});
  if (!group.calls.empty() && (group.comm != comm || group.stream != stream)) {
    broken_rule("the stand-in takes one communicator and one stream in a group call");
  }
  group.comm = comm;
  group.stream = stream;
  group.calls.push_back(call);
  return ncclSuccess;
}

}  // namespace

void stand_in_break_communicator() {
  const std::lock_guard lock(registry().mutex);
  std::ranges::find_if(registry().communicators, [](const ncclComm& comm) {
    return !comm.gone;
  })->fabric.error = ncclSystemError;
}

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}
const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError   ? "unhandled system error"
         : result == ncclRemoteError ? "remote process exited"
                                     : "invalid usage";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  ("stand-in-" + std::to_string(::getpid()) + '-' + std::to_string(std::random_device()()))
      .copy(id->internal, sizeof id->internal);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  count_call(__func__);
  *comm = make_communicator(id.internal, rank, size, current_device(),
                            config == nullptr || config->blocking != 0);
  return run_job(*comm, [made = *comm] { form(made); });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t* child, ncclConfig_t* config) {
  count_call(__func__);
  const Inside inside(comm);
  require_idle(comm);
  if (comm->kernel_running || (comm->last_kernel && !*comm->last_kernel))
    broken_rule("a communicator was split with work outstanding");
  if (colour < 0 && colour != NCCL_SPLIT_NOCOLOR) return ncclInvalidArgument;
  *child = nullptr;
  const bool blocking = config == nullptr ? comm->blocking : config->blocking != 0;
  const std::string name =
      comm->fabric.name + '/' + std::to_string(++comm->splits) + '.' + std::to_string(colour);
  return run_job(comm, [=] {
    Fabric& fabric = comm->fabric;
    std::vector<std::string> choices;
    if (!fabric.gather(std::to_string(colour) + ' ' + std::to_string(key), choices) || colour < 0) return;
    int rank = 0;
    int size = 0;
    for (int other = 0; other < fabric.size; ++other) {
      std::size_t end = 0;
      if (std::stoi(choices[other], &end) != colour) continue;
      ++size;
      if (std::pair(std::stoi(choices[other].substr(end)), other) < std::pair(key, fabric.rank)) ++rank;
    }
    ncclComm_t made = make_communicator(name, rank, size, fabric.device, blocking);
    std::atomic<bool> formed = false;
    std::thread forming([&] {
      form(made);
      formed = true;
    });
    for (; !formed; std::this_thread::sleep_for(std::chrono::microseconds(200)))
      made->fabric.aborted = fabric.aborted.load();
    forming.join();
    *child = made;
  });
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* /*excluded*/, int /*count*/, ncclComm_t* /*child*/,
                            ncclConfig_t* /*config*/, int /*flags*/) {
  if (comm->fabric.error == ncclSuccess) broken_rule("the stand-in shrinks no healthy communicator");
  return comm->fabric.error;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Inside inside(comm);
  if (comm->launch && --comm->polls_left <= 0 && is_connected(comm)) {
    set_launch_pending(comm->launch_stream, false);
    std::exchange(comm->launch, nullptr)();
  }
  comm->in_progress = comm->launch || comm->job_running;
  const ncclResult_t error = comm->fabric.error;
  *state = error == ncclSuccess && comm->in_progress ? ncclInProgress : error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  count_call(__func__);
  const Inside inside(comm);
  require_idle(comm);
  comm->finalized = true;
  return run_job(comm, [comm, last = comm->last_kernel] {
    await(last);
    comm->fabric.flush();
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Inside inside(comm);
  if (!comm->finalized || comm->in_progress)
    broken_rule("a communicator was destroyed before it was finalised");
  comm->gone = true;
  reclaim(comm);
  count_call(__func__);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  ncclGroupStart();
  {
    const Inside inside(comm);
    if (comm->blocking) broken_rule("a blocking communicator was aborted");
    if (comm->launch) set_launch_pending(comm->launch_stream, false);
    comm->gone = true;
    comm->fabric.aborted = true;
    group.aborts.push_back(comm);
  }
  const ncclResult_t result = ncclGroupEnd();
  count_call(__func__);
  return result;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group.depth > 0) return ncclSuccess;
  Group ended = std::exchange(group, {});
  std::ranges::for_each(ended.aborts, reclaim);
  return ended.calls.empty() ? ncclSuccess : launch(ended.comm, ended.stream, std::move(ended.calls));
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {{Label::all_reduce, type, op, 0, count}, in, out});
}
ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {{Label::reduce, type, op, root, count}, in, out});
}
ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {{Label::reduce_scatter, type, op, 0, count}, in, out});
}
ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {{Label::broadcast, type, ncclSum, root, count}, in, out});
}
ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return add(comm, stream, {{Label::all_gather, type, ncclSum, 0, count}, in, out});
}
ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(comm, stream, {{Label::transfer, type, ncclSum, 0, count}, in, nullptr, peer});
}
ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(comm, stream, {{Label::transfer, type, ncclSum, 0, count}, nullptr, out, peer});
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
