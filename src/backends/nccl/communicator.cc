#include "backends/nccl/communicator.h"

#include "backends/nccl/library.h"
#include "backends/staging/stream_wait.h"
#include "base/hash.h"
#include "base/wire.h"

namespace collectives::detail {
namespace {

using State = NcclCommunicator::State;

ncclConfig_t non_blocking() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

}  // namespace

struct NcclCommunicator::Handle {
  /// Makes one call, with the lock: an abort is safe only while no thread is inside NCCL.
  template <class Call>
  State call(const Call& make_call) {
    const std::lock_guard lock(mutex);
    return closed || error != ncclSuccess ? State::broken : note(make_call());
  }

  State note(ncclResult_t result) {
    if (result == ncclSuccess) return State::ready;
    if (result == ncclInProgress) return State::in_progress;
    error = result;
    const char* const detail = api.ncclGetLastError(comm);
    error_text = fmt::format("{}{}{}", api.ncclGetErrorString(result), *detail == '\0' ? "" : ": ", detail);
    return State::broken;
  }

  ncclResult_t poll() const {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t result = api.ncclCommGetAsyncError(comm, &state);
    return result == ncclSuccess ? state : result;
  }

  /// Finalising may wait for the peers, which need not drop their groups when this rank does.
  bool finalize() const {
    ncclResult_t state = api.ncclCommFinalize(comm);
    const TimePoint give_up = deadline_after(std::chrono::minutes(1));
    while ((state == ncclSuccess || state == ncclInProgress) && Clock::now() < give_up) {
      state = poll();
      if (state == ncclSuccess) return true;
      std::this_thread::sleep_for(Milliseconds(1));
    }
    return false;
  }

  /// Either way, NCCL then waits until every graph that captured the communicator is destroyed.
  void close(bool orderly) {
    {
      const std::lock_guard lock(mutex);
      closed = true;
    }
    if (comm != nullptr) {
      orderly&& error == ncclSuccess&& finalize() ? api.ncclCommDestroy(comm) : api.ncclCommAbort(comm);
    }
    if (child != nullptr) api.ncclCommAbort(child);
    const std::lock_guard lock(mutex);
    memory.clear();
  }

  const NcclApi& api = nccl_api();
  std::mutex mutex;
  ncclComm_t comm = nullptr;
  /// NCCL writes this when a split finishes, which may be after the call was given up.
  ncclComm_t child = nullptr;
  bool closed = false;
  ncclResult_t error = ncclSuccess;
  std::string error_text;
  std::vector<std::shared_ptr<void>> memory;
};

void poll_members(Watch& watch) {
  Team& team = watch.team();
  if (const auto death = team.find_fatal_departure({.kind = OpKind::exchange}, {}, {})) watch.fail(*death);
  std::vector<int> present;
  for (int rank = 0; rank < team.size(); ++rank) {
    if (rank != team.rank() && !team.has_departed(rank)) present.push_back(rank);
  }
  watch.poll(present);
}

NcclCommunicator::NcclCommunicator(const Cuda& cuda, int device, int rank, int size)
    : cuda_(cuda), device_(device), rank_(rank), size_(size), handle_(std::make_shared<Handle>()) {}

NcclCommunicator::~NcclCommunicator() {
  close(false);
  if (closing_) closing_->wait_for(std::chrono::seconds(2));
}

std::unique_ptr<NcclCommunicator> NcclCommunicator::create(const Cuda& cuda, int device, Watch& watch) {
  constexpr std::uint64_t topic = hash_text("nccl id");
  Team& team = watch.team();
  auto made = std::make_unique<NcclCommunicator>(cuda, device, team.rank(), team.size());
  Handle& handle = *made->handle_;
  ncclUniqueId id{};
  if (team.rank() != 0) {
    id = WireReader(team.receive(0, topic, watch).body).get<ncclUniqueId>();
  } else if (handle.call([&] { return handle.api.ncclGetUniqueId(&id); }) != State::broken) {
    team.broadcast(topic, encode(id));
  }
  ncclConfig_t config = non_blocking();
  handle.call(
      [&] { return handle.api.ncclCommInitRankConfig(&handle.comm, team.size(), id, team.rank(), &config); });
  made->await_forming(watch);
  return made;
}

std::unique_ptr<NcclCommunicator> NcclCommunicator::split(std::optional<int> colour, int key, int size,
                                                          Watch& watch) {
  Handle& handle = *handle_;
  ncclConfig_t config = non_blocking();
  handle.call([&] {
    return handle.api.ncclCommSplit(handle.comm, colour.value_or(NCCL_SPLIT_NOCOLOR), key, &handle.child,
                                    &config);
  });
  await_forming(watch);
  if (!colour) return nullptr;
  auto child = std::make_unique<NcclCommunicator>(cuda_, device_, key, size);
  handle.call([&] {
    child->handle_->comm = std::exchange(handle.child, nullptr);
    return ncclSuccess;
  });
  child->await_forming(watch);
  return child;
}

void NcclCommunicator::await_forming(Watch& watch) {
  // An error is often the effect of a death, which the control plane is given a moment to report.
  std::optional<TimePoint> give_up;
  for (Pacer pacer(watch.team());;) {
    const State now = state();
    if (now == State::ready) return watch.progressed();
    if (now == State::broken && !give_up) give_up = deadline_after(ControlPlane::patience);
    if (give_up && Clock::now() >= *give_up) watch.fail(failure(watch.team(), ErrorCode::unavailable));
    if (pacer.pause()) poll_members(watch);
  }
}

State NcclCommunicator::issue(const Op& op, Stream stream) {
  return handle_->call(
      [&] { return issue_collective(handle_->api, handle_->comm, rank_, size_, op, stream); });
}

State NcclCommunicator::issue(std::span<const Transfer> transfers, Stream stream) {
  return handle_->call([&] { return issue_transfers(handle_->api, handle_->comm, transfers, stream); });
}

State NcclCommunicator::state() {
  const std::unique_lock lock(handle_->mutex, std::try_to_lock);
  if (!lock) return State::in_progress;
  return handle_->closed || handle_->error != ncclSuccess ? State::broken : handle_->note(handle_->poll());
}

Failure NcclCommunicator::failure(const Team& team, ErrorCode code) {
  const std::lock_guard lock(handle_->mutex);
  Failure failure = team.own_failure(
      code, fmt::format("got an error from NCCL: {}. NCCL_DEBUG=INFO shows more.", handle_->error_text));
  if (handle_->error == ncclRemoteError) failure.culprits.clear();
  return failure;
}

void NcclCommunicator::keep(std::shared_ptr<void> memory) {
  const std::lock_guard lock(handle_->mutex);
  handle_->memory.push_back(std::move(memory));
}

// Aborting one communicator can wait for the kernels of another, so aborts that run one after the other can
// deadlock. Each has its own thread, which is also what putting them in one group call comes to.
void NcclCommunicator::close(bool orderly) noexcept {
  if (closing_) return;
  try {
    closing_.emplace(cuda_, device_, [handle = handle_, orderly] { handle->close(orderly); });
  } catch (const std::exception&) {
    // Without a thread there is nothing safe to do, and the next call tries again.
  }
}

}  // namespace collectives::detail
