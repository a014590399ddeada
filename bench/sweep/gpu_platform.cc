#include "sweep/gpu_platform.h"

#include "backends/nccl/library.h"
#include "base/errors.h"
#include "call/validate.h"
#include "cuda/runtime.h"

namespace collectives::bench {
namespace {

using detail::OpKind;

/// NCCL with nothing around it: no check, no deadline and no event.
class BareNccl {
 public:
  BareNccl(GroupCoordinator& world, bool blocking) : rank_(world.rank()), size_(world.size()) {
    ncclUniqueId id{};
    if (rank_ == 0) settle(api_.ncclGetUniqueId(&id));
    world.broadcast(id.internal, 0);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking ? 1 : 0;
    settle(api_.ncclCommInitRankConfig(&comm_, size_, id, rank_, &config));
  }
  BareNccl(const BareNccl&) = delete;
  BareNccl& operator=(const BareNccl&) = delete;
  ~BareNccl() {
    // After a failure this could wait for ever, and the process is about to end.
    if (std::uncaught_exceptions() == 0 && outcome(api_.ncclCommFinalize(comm_)) == ncclSuccess)
      api_.ncclCommDestroy(comm_);
  }

  void run(const Case& call, const Arguments& arguments, int times, Stream stream) const {
    const auto& [in, out] = arguments;
    if (call.collective == Collective::sendrecv) {
      const std::array ring = {Transfer::send(in, (rank_ + 1) % size_),
                               Transfer::recv(out, (rank_ + size_ - 1) % size_)};
      for (int i = 0; i < times; ++i) settle(issue_transfers(api_, comm_, ring, stream));
      return;
    }
    constexpr std::array kinds = {OpKind::all_reduce, OpKind::reduce,     OpKind::reduce_scatter,
                                  OpKind::broadcast,  OpKind::all_gather, OpKind::gather,
                                  OpKind::scatter,    OpKind::all_to_all};
    const OpKind kind = kinds.at(static_cast<std::size_t>(call.collective));
    detail::Op op{kind, kind == OpKind::broadcast ? out : in, out, call.op, call.root};
    detail::validate(op, rank_, size_);
    for (int i = 0; i < times; ++i) settle(issue_collective(api_, comm_, rank_, size_, op, stream));
  }

 private:
  ncclResult_t outcome(ncclResult_t result) const {
    while (result == ncclInProgress) {
      const ncclResult_t asked = api_.ncclCommGetAsyncError(comm_, &result);
      if (asked != ncclSuccess) return asked;
    }
    return result;
  }
  void settle(ncclResult_t result) const {
    result = outcome(result);
    if (result != ncclSuccess)
      detail::throw_error(ErrorCode::system, "bare NCCL: {}", api_.ncclGetErrorString(result));
  }

  const detail::NcclApi& api_ = detail::nccl_api();
  int rank_;
  int size_;
  ncclComm_t comm_ = nullptr;
};

class GpuPlatform : public Platform {
 public:
  GpuPlatform(const detail::Cuda& cuda, GroupCoordinator& world, bool with_bare)
      : cuda_(cuda), group_(world.device_group()), device_(world.device()) {
    if (!with_bare) return;
    non_blocking_.emplace(world, false);
    blocking_.emplace(world, true);
  }

  Device device() const override { return device_; }
  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    return cuda_.allocate(std::max<std::size_t>(bytes, 1), stream_.get(), stream_.get());
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    cuda_.copy(to, from, bytes, stream_.get());
    cuda_.synchronize(stream_.get());
  }
  void choose(Caller caller) override { caller_ = caller; }
  double run(const Case& call, const Arguments& arguments, int times) override {
    const CallOptions options{.stream = stream_.get()};
    cuda_.record(start_, options.stream);
    if (caller_ == Caller::library) {
      for (int i = 0; i < times; ++i) invoke(group_, call, arguments, options);
    } else {
      (caller_ == Caller::bare_blocking ? blocking_ : non_blocking_)
          ->run(call, arguments, times, options.stream);
    }
    cuda_.record(end_, options.stream);
    group_.synchronize(options.stream);
    return cuda_.seconds_between(start_, end_);
  }

 private:
  const detail::Cuda& cuda_;
  detail::OwnedStream stream_ = cuda_.make_stream();
  detail::Event start_ = cuda_.make_event(true);
  detail::Event end_ = cuda_.make_event(true);
  Communicator group_;
  Device device_;
  Caller caller_ = Caller::library;
  std::optional<BareNccl> non_blocking_;
  std::optional<BareNccl> blocking_;
};

}  // namespace

std::unique_ptr<Platform> make_gpu_platform(GroupCoordinator& world, bool with_bare) {
  const detail::Cuda& cuda = *detail::load_cuda().cuda;
  cuda.set_device(world.device().index());
  return std::make_unique<GpuPlatform>(cuda, world, with_bare);
}

}  // namespace collectives::bench
